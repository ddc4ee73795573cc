#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "frameworks/gradient_rules.hpp"
#include "frameworks/tensor_builder.hpp"
#include "ir/builder.hpp"
#include "ir/program.hpp"

namespace graphopt {

enum class Copy : std::uint8_t {
  Local,  ///< Within the device.
  ToHost,
  ToDevice,
  HostToHost,  ///< What stands in for both transfers where there is no device.
};

/// What graphopt knows of one family of ops: their facts, and how to spell the ops that rewrites add.
class Framework {
 public:
  virtual ~Framework() = default;

  /// Gives ops their facts and the program its inputs and outputs, from the ops alone.
  virtual void describe(Program& program) const = 0;

  /// Called once dimensions are bound.
  [[nodiscard]] virtual double flops(const Program& /*program*/, const Op& op) const {
    return op.facts.flops;
  }

  virtual ValueId copy(Builder& builder, ValueId value, Copy kind) const = 0;

  /// Whether transfers run beside other ops. If so, `wait_for_copy` can hold a value while it is copied.
  [[nodiscard]] virtual bool overlaps_transfers() const { return false; }
  virtual void wait_for_copy(Builder& /*builder*/, ValueId /*value*/) const {}

  /// Records, in the framework's own marks, that `clone` repeats `original` for the sake of `reader`.
  virtual void mark_clone(Op& /*original*/, Op& /*clone*/, const Op& /*reader*/) const {}

  /// Result 0 of an op that has a `mask` fact, bit for bit, from its operands and its mask.
  virtual ValueId apply_mask(Builder& /*builder*/, const Op& /*op*/) const { return kNone; }

  /// The generator's present state, for a later replay of `op`, which has the `replayable` fact.
  virtual ValueId save_generator(Builder& /*builder*/, const Op& /*op*/) const { return kNone; }

  /// Appends the draw of a seed and returns `op`'s operands with it wired in, if the op can take one.
  virtual std::optional<std::vector<ValueId>> draw_seed(Builder& /*builder*/, const Op& /*op*/) const {
    return std::nullopt;
  }

  /// How to make the executor run ops in file order. Empty if it always does, which makes fences needless.
  [[nodiscard]] virtual std::string order_advice() const { return {}; }

  /// Makes later readers of each of `values` wait until `anchor` has been computed.
  virtual void fence(Builder& /*builder*/, const std::vector<ValueId>& /*values*/, ValueId /*anchor*/) const {
  }

  [[nodiscard]] virtual const TensorBuilder& arithmetic() const = 0;

  /// Null if its programs come with their gradients.
  [[nodiscard]] virtual const GradientRules* calculus() const { return nullptr; }

  /// What is known of an op before it is part of a program.
  [[nodiscard]] virtual Facts facts_by_name(const std::string& /*name*/) const { return {}; }

  /// As a `SizeRule`.
  virtual void size_result(const Program& /*program*/, const std::vector<OpId>& /*producers*/,
                           const Op& /*op*/, Slot /*slot*/, Type& /*type*/) const {}

  /// Spells out an input that the builder has been given.
  virtual void declare_input(Builder& /*builder*/, ValueId /*input*/) const {}
  virtual void declare_output(Builder& builder, ValueId value, const std::string& name) const {
    builder.add_output(name, value);
  }

  /// Appends `op`, or what stands for it in training or in test mode.
  virtual void append_in_mode(Builder& builder, const Op& op, bool trains) const = 0;

  /// Whether it can define a value as any contents of the right shape. For a dynamic one, that is from
  /// `shape_of`.
  [[nodiscard]] virtual bool has_stand_ins() const { return false; }
  virtual void stand_in(Builder& /*builder*/, ValueId /*value*/, ValueId /*shape*/) const {}

  virtual ValueId shape_of(Builder& /*builder*/, ValueId /*value*/) const { return kNone; }
};

const Framework& framework_of(const Program& program);

}  // namespace graphopt
