#pragma once

// A framework's gradient rules and optimizer ops.

#include <functional>
#include <optional>
#include <vector>

#include "ir/builder.hpp"

namespace graphopt {

/// The gradient of the input `w` is the output `w@GRAD`, and that of output 0 is the input `grad_input_0`.
inline constexpr std::string_view kGradientSuffix = "@GRAD";
inline constexpr std::string_view kOutputGradientPrefix = "grad_input_";

struct OptimizerSettings {
  enum class Kind : std::uint8_t { Sgd, Momentum, AdamW } kind = Kind::Sgd;
  double rate = 0;
  double momentum = 0;
  bool nesterov = false;
  double beta1 = 0;
  double beta2 = 0;
  double epsilon = 0;
  double weight_decay = 0;
  enum class Clipping : std::uint8_t { None, Value, Norm, GlobalNorm } clipping = Clipping::None;
  double clipping_limit = 0;
};

struct Trainable {
  ValueId parameter = kNone;
  ValueId gradient = kNone;
  bool decays = true;
};

class GradientRules {
 public:
  virtual ~GradientRules() = default;

  /// The operands that gradients flow to. Nothing if the op has no rule.
  [[nodiscard]] virtual std::optional<std::vector<Slot>> differentiable_operands(const Op& op) const = 0;

  /// The gradients of the `wanted` operands, and kNone for others. `of_result` makes that of a result.
  virtual std::vector<ValueId> pull_back(Builder& builder, const Op& op, const std::vector<bool>& wanted,
                                         const std::function<ValueId(Slot)>& of_result) const = 0;

  virtual ValueId sum(Builder& builder, ValueId first, ValueId second) const = 0;
  virtual ValueId pack(Builder& builder, const std::vector<ValueId>& members) const = 0;
  virtual std::vector<ValueId> unpack(Builder& builder, ValueId tuple) const = 0;

  virtual void append_update(Builder& builder, const OptimizerSettings& settings,
                             std::vector<Trainable> trainables) const = 0;
};

}  // namespace graphopt
