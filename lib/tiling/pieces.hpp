#pragma once

// Appends the ops that take tiles from whole tensors, and that put tiles together again.

#include <set>

#include "frameworks/framework.hpp"
#include "tiling/dataflow.hpp"

namespace graphopt::tiling {

/// One tile's share of a cut. `begin` means nothing if the cut's size is dynamic.
struct Span {
  std::int64_t index = 0;
  std::int64_t count = 1;
  std::int64_t begin = 0;
  Extent length;
};

class Cutter {
 public:
  /// What each method makes from a value has that value's original.
  explicit Cutter(Builder& builder);

  /// The type of a tile of `value`.
  [[nodiscard]] Type type_of(ValueId value, const Cut& cut, const Span& span) const;

  ValueId slice(ValueId whole, const Cut& cut, const Span& span);
  ValueId fill(const Type& type, double number) { return ops_.fill(builder_, type, number, length_); }

  /// Defines `whole`. `order` is that of its axes in memory, or empty.
  void join(ValueId whole, const Cut& cut, std::vector<ValueId> tiles, const Integers& order);

  /// Adds one of `count` addends. `total` is kNone for the first.
  ValueId add(ValueId total, ValueId addend, std::int64_t count);

  /// Defines `whole` as `total`, which the last op returned. The proof tells storages apart by their writes,
  /// so one that is to be written again must be `fresh`.
  void finish_sum(ValueId whole, ValueId total, bool fresh);

  /// `tile`, or a copy if a slice has left gaps in it.
  ValueId dense(ValueId tile);

  /// What a reshape to `type` is to read in place of `tile`.
  ValueId ready_for_reshape(ValueId tile, const Type& type);
  void note_view(ValueId view, ValueId base);

  /// Makes the lengths of a dynamic size's parts known to `length`.
  void measure_parts(const Extent& size, std::int64_t count);
  [[nodiscard]] const LengthSource& length() const { return length_; }

  /// Lets go of the whole tensors that were split, when a loop ends.
  void forget_splits() { splits_.clear(); }

 private:
  ValueId reshape(ValueId value, const Shape& to);
  ValueId length_of(const Extent& extent);
  [[nodiscard]] Shape shape(ValueId value) const;
  [[nodiscard]] Element element(ValueId value) const { return builder_.program().type_of(value).element; }

  Builder& builder_;
  const TileOps& ops_;
  LengthSource length_;
  std::map<std::string, ValueId> lengths_;  ///< By formula.
  std::map<std::pair<ValueId, std::string>, std::vector<ValueId>>
      splits_;  ///< By value and the cut's outer extent.
  std::set<ValueId> has_gaps_;
};

}  // namespace graphopt::tiling
