#pragma once

// Optimizer ops, for the passes that add them and those that take them apart.

#include "ir/builder.hpp"

namespace graphopt {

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
  bool has_master_weights = true;  ///< Parameters in half precision are updated in a float32 copy.
};

struct Trainable {
  ValueId parameter = kNone;
  ValueId gradient = kNone;
  bool decays = true;
};

struct Use {
  OpId op = kNone;
  Slot slot = 0;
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
  Slot skip = kNone;         ///< The operand that makes it do nothing, when scaled gradients have overflowed.
  Use before_decay;          ///< Where the gradient is read before other ops add weight decay to it.
  double momentum = 0;
  bool nesterov = false;
  double gradient_scale = 1;  ///< Applied inside the op, as is `l2_decay`.
  double l2_decay = 0;

  OpId clipping = kNone;  ///< The op that clips this gradient by its own norm.
  void (*scale_clipping)(Op& clipping, double factor) = nullptr;

  /// For Momentum: appends plain SGD along `direction` in place of `op`, and stores `velocity` unless it is
  /// kNone. It defines the results of `op`, so their readers need no change.
  void (*descend)(Builder&, const Op& op, ValueId direction, ValueId velocity) = nullptr;
};

/// Op `id` must have an `update` fact.
OptimizerStep read_optimizer_step(const Program& program, const std::vector<OpId>& producers, OpId id);

}  // namespace graphopt
