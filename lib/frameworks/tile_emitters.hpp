#pragma once

#include "frameworks/tiling_rule.hpp"

namespace graphopt {

/// The ops that make and join tiles. Each returns a new value.
struct TileOps {
  ValueId (*slice)(Builder&, ValueId value, std::size_t axis, std::int64_t start, const Type& type);
  ValueId (*concatenate)(Builder&, const std::vector<ValueId>& parts, std::size_t axis, const Type& type);
  ValueId (*reshape)(Builder&, ValueId value, const Type& type, const LengthSource&);
  ValueId (*fill)(Builder&, const Type& type, double number, const LengthSource&);

  /// Adds in place. `total` may have more bits than `addend`.
  ValueId (*accumulate)(Builder&, ValueId total, ValueId addend);

  /// Multiplies by a tensor of one element, and keeps the type.
  ValueId (*scale)(Builder&, ValueId value, ValueId factor);

  /// In a dialect with strides: a dense copy, with its axes in this order in memory, or else row-major.
  ValueId (*lay_out)(Builder&, ValueId value, const Integers& order, const LengthSource&) = nullptr;

  /// Makes `sum`, if it is an `accumulate` of the result of `product`, compute that result itself as it adds.
  void (*fuse)(const Program&, const std::vector<OpId>& producers, const Op& product, Op& sum) = nullptr;

  // For dynamic dimensions.
  std::vector<ValueId> (*split)(Builder&, ValueId value, std::size_t axis, const std::vector<Type>&,
                                const LengthSource&) = nullptr;
  ValueId (*length_of)(Builder&, ValueId tensor, std::size_t axis) = nullptr;
  ValueId (*multiply_lengths)(Builder&, const std::vector<ValueId>& lengths, std::int64_t number) = nullptr;
  ValueId (*shorten_length)(Builder&, ValueId length, std::int64_t by) = nullptr;
  std::int64_t most_parts = kMostBytes;  ///< That `split` can make.

  /// In a dialect that does not name its lengths: the two that this op requires to be equal, if `length_of`
  /// has made it for that.
  std::optional<std::pair<Extent, Extent>> (*checked_lengths)(const Program&,
                                                              const std::vector<OpId>& producers,
                                                              const Op&) = nullptr;

  /// Where `split` makes a tuple: the tensor whose parts this op takes out of one, or kNone.
  ValueId (*split_source)(const Program&, const std::vector<OpId>& producers, const Op&) = nullptr;
};

}  // namespace graphopt
