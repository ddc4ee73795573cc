#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ir/builder.hpp"

namespace graphopt {

struct Use {
  OpId op = kNone;
  Slot slot = 0;
};

struct RankGroup {
  std::int64_t ranks = 1;
  std::string name;  ///< As in `Facts::group`.
};

/// One parameter's optimizer op, taken apart.
struct OptimizerStep {
  enum class Rule : std::uint8_t { Sgd, Momentum, Other };

  Rule rule = Rule::Other;
  std::string obstacle;  ///< If not empty, why its gradient must be left alone.
  ValueId parameter = kNone;
  ValueId master = kNone;  ///< A full-precision copy of the parameter.
  ValueId gradient = kNone;
  ValueId velocity = kNone;  ///< Absent if the momentum is zero.
  Use before_decay;          ///< Where the gradient is read before other ops add weight decay to it.
  OpId clipping = kNone;     ///< The op that clips this gradient by its own norm.
  double momentum = 0;
  bool nesterov = false;
  double gradient_scale = 1;  ///< Applied inside the op,
  double l2_decay = 0;        ///< as is this.
};

/// The tensor operations from which a pass can build new computation. Binary ones broadcast one element.
class TensorBuilder {
 public:
  enum class Binary : std::uint8_t { Add, Subtract, Multiply, GreaterEqual };

  virtual ~TensorBuilder() = default;

  virtual ValueId state(Builder& builder, const std::string& name, const Type& type) const = 0;
  virtual ValueId full(Builder& builder, const Type& type, double value) const = 0;
  virtual ValueId full_like(Builder& builder, ValueId like, double value) const = 0;
  virtual ValueId integers(Builder& builder, const std::vector<std::int64_t>& values) const = 0;
  virtual ValueId binary(Builder& builder, Binary kind, ValueId left, ValueId right) const = 0;
  virtual ValueId abs(Builder& builder, ValueId value) const = 0;
  virtual ValueId cast(Builder& builder, ValueId value, Element element) const = 0;
  virtual ValueId reshape(Builder& builder, ValueId value, const std::vector<std::int64_t>& dims) const = 0;
  virtual ValueId clip_by_norm(Builder& builder, ValueId value, double norm) const = 0;

  // These work on vectors; `count` is a tensor of one element.
  virtual ValueId positions_of_largest(Builder& builder, ValueId vector, ValueId count) const = 0;
  virtual ValueId gather(Builder& builder, ValueId vector, ValueId positions) const = 0;
  virtual ValueId scatter(Builder& builder, ValueId vector, ValueId positions, ValueId items) const = 0;

  virtual ValueId concatenate(Builder& builder, const std::vector<ValueId>& vectors) const = 0;
  virtual ValueId slice(Builder& builder, ValueId vector, std::int64_t start, std::int64_t length) const = 0;
  virtual ValueId prefix(Builder& builder, ValueId vector, ValueId count) const = 0;

  /// `length` zeros with `items` added at `positions`, which are `parts` equal runs without a repeat in any.
  virtual ValueId add_up(Builder& builder, std::int64_t length, ValueId positions, ValueId items,
                         std::int64_t parts) const = 0;

  /// The sum of the ranks' vectors, and all of them in turn.
  virtual ValueId all_reduce(Builder& builder, ValueId vector, const RankGroup& group) const = 0;
  virtual ValueId all_gather(Builder& builder, ValueId vector, const RankGroup& group) const = 0;

  /// Defines the results of an all-reduce as its operands times `factor`, in place if it works in place.
  virtual void scale_in_place_of(Builder& builder, const Op& all_reduce, double factor) const = 0;

  /// Multiplies the norm of an `OptimizerStep::clipping` op.
  virtual void loosen_clipping(Op& /*op*/, double /*factor*/) const {}

  /// Overwrites `state`.
  virtual void store(Builder& builder, ValueId state, ValueId value) const = 0;

  /// `op` must have an `update` fact.
  [[nodiscard]] virtual OptimizerStep read_step(const Program& program, const std::vector<OpId>& producers,
                                                OpId op) const = 0;

  /// Plain SGD along `direction`, in place of `momentum_op`; `velocity`, if any, becomes the stored one.
  /// It defines that op's results, so their readers need no change.
  virtual void descend(Builder& builder, const Op& momentum_op, ValueId direction,
                       ValueId velocity) const = 0;

 protected:
  static Type binary_type(const Builder& builder, Binary kind, ValueId left, ValueId right) {
    const Type& first = builder.program().type_of(left);
    const Type& second = builder.program().type_of(right);
    const Type& larger = second.elements() > first.elements() ? second : first;
    return Type::tensor(kind == Binary::GreaterEqual ? Element::Bool : larger.element, larger.dims);
  }

  static Type joined_type(const Builder& builder, const std::vector<ValueId>& vectors,
                          std::int64_t times = 1) {
    Type joined = Type::tensor(builder.program().type_of(vectors[0]).element, {0});
    for (const ValueId vector : vectors) {
      const Type& part = builder.program().type_of(vector);
      joined.dims[0] =
          part.is_dynamic() || joined.is_dynamic() ? kDynamic : joined.dims[0] + times * part.dims[0];
    }
    return joined;
  }
};

}  // namespace graphopt
