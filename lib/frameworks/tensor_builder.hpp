#pragma once

// Builds new computation in any dialect. Types are inferred here, so a dialect only spells each primitive.

#include "ir/builder.hpp"

namespace graphopt {

struct Framework;

struct RankGroup {
  std::int64_t ranks = 1;
  std::string name;  ///< As in `Facts::group`.
};

/// One operation for a dialect to spell. The TensorBuilder method of the same name says what it does.
struct Primitive {
  enum class Kind : std::uint8_t {
    Full,
    FullLike,
    Table,
    Add,
    Subtract,
    Multiply,
    Divide,
    Maximum,
    GreaterEqual,
    Abs,
    Norm,
    Cast,
    Reshape,
    TopK,
    Gather,
    Scatter,
    Concatenate,
    Slice,
    Prefix,
    AddUp,
    AllReduce,
    AllGather,
    Store,
    Scale,
    ScaleInPlace
  };

  Kind kind;
  std::vector<ValueId> operands;
  Type type;          ///< Of the result.
  double number = 0;  ///< The fill value or factor.
  Integers integers;  ///< A table's entries, a slice's start and end, or the parts of AddUp.
  RankGroup group;
  ValueId result = kNone;  ///< Of the two Scale kinds: the existing value that they define.
};

class TensorBuilder {
 public:
  explicit TensorBuilder(Builder& builder);

  [[nodiscard]] const Type& type_of(ValueId value) const { return builder_.program().type_of(value); }

  /// A persistent input that starts at zero.
  ValueId state(const std::string& name, const Type& type);
  void store(ValueId state, ValueId value) { emit({Kind::Store, {state, value}, type_of(state)}); }

  ValueId full(const Type& type, double value) { return emit({Kind::Full, {}, type, value}); }
  ValueId full_like(ValueId like, double value) {
    return emit({Kind::FullLike, {like}, type_of(like), value});
  }
  ValueId table(const Integers& values);

  // Either operand may have one element, which is broadcast.
  ValueId add(ValueId a, ValueId b) { return binary(Kind::Add, a, b); }
  ValueId subtract(ValueId a, ValueId b) { return binary(Kind::Subtract, a, b); }
  ValueId multiply(ValueId a, ValueId b) { return binary(Kind::Multiply, a, b); }
  ValueId greater_equal(ValueId a, ValueId b) { return binary(Kind::GreaterEqual, a, b); }

  ValueId abs(ValueId value) { return emit({Kind::Abs, {value}, type_of(value)}); }
  ValueId cast(ValueId value, Element element);
  ValueId reshape(ValueId value, const Integers& dims);

  /// limit / max(norm, limit), by which clipping multiplies.
  ValueId clipping_factor(ValueId norm, ValueId limit);
  ValueId clip_by_norm(ValueId value, double limit);

  // These work on vectors; `count` is a tensor of one element. `top_k` gives positions.
  ValueId top_k(ValueId vector, ValueId count);
  ValueId gather(ValueId vector, ValueId positions);
  ValueId scatter(ValueId vector, ValueId positions, ValueId items);
  ValueId concatenate(const std::vector<ValueId>& vectors);
  ValueId slice(ValueId vector, std::int64_t start, std::int64_t length);
  ValueId prefix(ValueId vector, ValueId count);

  /// `length` zeros with `items` added at `positions`, which are `parts` equal runs without a repeat in any.
  ValueId add_up(std::int64_t length, ValueId positions, ValueId items, std::int64_t parts);

  ValueId all_reduce(ValueId vector, const RankGroup& group);  ///< The sum of the ranks' vectors.
  ValueId all_gather(ValueId vector, const RankGroup& group);  ///< Their concatenation.

  /// Defines the results of `op` as its operands times `factor`, in place where it works in place.
  void scale_instead_of(const Op& op, double factor);

 private:
  using Kind = Primitive::Kind;

  ValueId emit(const Primitive& primitive);
  ValueId binary(Kind kind, ValueId a, ValueId b);
  [[nodiscard]] Type vector_like(ValueId value, std::int64_t length) const;

  Builder& builder_;
  const Framework& framework_;
};

}  // namespace graphopt
