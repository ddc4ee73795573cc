#pragma once

// Builds new computation in any dialect. Types are inferred here, so a dialect only spells each primitive.

#include "ir/builder.hpp"

namespace graphopt {

struct RankGroup {
  std::int64_t ranks = 1;  ///< 0 for however many there are.
  std::string name;        ///< As in `Facts::group`.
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
    Where,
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
  explicit TensorBuilder(Builder& builder) : builder_(builder) {}

  [[nodiscard]] const Type& type_of(ValueId value) const { return builder_.program().type_of(value); }

  /// A persistent input that starts at zero.
  ValueId state(const std::string& name, const Type& type);
  void store(ValueId state, ValueId value) { emit({Kind::Store, {state, value}, type_of(state)}); }

  ValueId full(const Type& type, double value) { return emit({Kind::Full, {}, type, value}); }
  ValueId full_like(ValueId like, double value) {
    return emit({Kind::FullLike, {like}, type_of(like), value});
  }
  ValueId table(const Integers& values) {
    return emit(
        {.kind = Kind::Table, .type = Type::tensor(Element::I64, {std::ssize(values)}), .integers = values});
  }

  // Either operand may have one element, which is broadcast.
  ValueId add(ValueId a, ValueId b) { return binary(Kind::Add, a, b); }
  ValueId subtract(ValueId a, ValueId b) { return binary(Kind::Subtract, a, b); }
  ValueId multiply(ValueId a, ValueId b) { return binary(Kind::Multiply, a, b); }
  ValueId divide(ValueId a, ValueId b) { return binary(Kind::Divide, a, b); }
  ValueId maximum(ValueId a, ValueId b) { return binary(Kind::Maximum, a, b); }
  ValueId greater_equal(ValueId a, ValueId b) { return binary(Kind::GreaterEqual, a, b); }

  /// All three have one shape.
  ValueId where(ValueId condition, ValueId if_true, ValueId if_false) {
    return emit({Kind::Where, {condition, if_true, if_false}, type_of(if_false)});
  }

  ValueId abs(ValueId value) { return emit({Kind::Abs, {value}, type_of(value)}); }
  ValueId cast(ValueId value, Element element) {
    if (type_of(value).element == element) return value;
    Type type = Type::tensor(element, type_of(value).dims);
    type.symbols = type_of(value).symbols;
    return emit({Kind::Cast, {value}, type});
  }
  ValueId reshape(ValueId value, const Integers& dims) {
    if (type_of(value).dims == dims) return value;
    return emit({Kind::Reshape, {value}, Type::tensor(type_of(value).element, dims)});
  }

  /// limit / max(norm, limit), by which clipping multiplies.
  ValueId clipping_factor(ValueId norm, ValueId limit) { return divide(limit, maximum(norm, limit)); }
  ValueId clip_by_norm(ValueId value, double limit);

  // These work on vectors; `count` is a tensor of one element. `top_k` gives positions.
  ValueId top_k(ValueId vector, ValueId count) {
    return emit({Kind::TopK, {vector, count}, Type::tensor(Element::I64, {kDynamic})});
  }
  ValueId gather(ValueId vector, ValueId positions) {
    return emit(
        {Kind::Gather, {vector, positions}, Type::tensor(type_of(vector).element, type_of(positions).dims)});
  }
  ValueId scatter(ValueId vector, ValueId positions, ValueId items) {
    return emit({Kind::Scatter, {vector, positions, items}, type_of(vector)});
  }
  ValueId concatenate(const std::vector<ValueId>& vectors);
  ValueId slice(ValueId vector, std::int64_t start, std::int64_t length) {
    return emit({Kind::Slice, {vector}, vector_like(vector, length), 0, {start, start + length}});
  }
  ValueId prefix(ValueId vector, ValueId count) {
    return emit({Kind::Prefix, {vector, count}, vector_like(vector, kDynamic)});
  }

  /// `length` zeros with `items` added at `positions`, which are `parts` equal runs without a repeat in any.
  ValueId add_up(std::int64_t length, ValueId positions, ValueId items, std::int64_t parts) {
    return emit({Kind::AddUp, {positions, items}, vector_like(items, length), 0, {parts}});
  }

  // The sum of the ranks' vectors, and their concatenation.
  ValueId all_reduce(ValueId vector, const RankGroup& group) {
    return emit({.kind = Kind::AllReduce, .operands = {vector}, .type = type_of(vector), .group = group});
  }
  ValueId all_gather(ValueId vector, const RankGroup& group);

  /// Defines the results of `op` as its operands times `factor`, in place where it works in place.
  void scale_instead_of(const Op& op, double factor);

 private:
  using Kind = Primitive::Kind;

  ValueId emit(const Primitive& primitive);
  ValueId binary(Kind kind, ValueId a, ValueId b) {
    const Type& larger = type_of(type_of(b).elements() > type_of(a).elements() ? b : a);
    const Element element = kind == Kind::GreaterEqual ? Element::Bool : larger.element;
    return emit({kind, {a, b}, Type::tensor(element, larger.dims)});
  }
  [[nodiscard]] Type vector_like(ValueId value, std::int64_t length) const {
    return Type::tensor(type_of(value).element, {length});
  }

  Builder& builder_;
};

}  // namespace graphopt
