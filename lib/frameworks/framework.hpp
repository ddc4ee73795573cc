#pragma once

// The seam between passes and dialects. What concerns one op is in its OpRecord. The rest is here, grouped by
// client. A dialect leaves out what it does not have.

#include "frameworks/losses.hpp"
#include "frameworks/op_table.hpp"
#include "frameworks/optimizers.hpp"
#include "frameworks/tensor_builder.hpp"
#include "frameworks/tile_emitters.hpp"

namespace graphopt {

/// The gradient of the input `w` is the output `w@GRAD`, and that of output 0 is the input `grad_input_0`.
inline constexpr std::string_view kGradientSuffix = "@GRAD";
inline constexpr std::string_view kOutputGradientPrefix = "grad_input_";

enum class Copy : std::uint8_t {
  Local,  ///< Within the device.
  ToHost,
  ToDevice,
  HostToHost,  ///< Replaces both transfers where there is no device.
};

/// For applying a schedule.
struct RematOps {
  ValueId (*copy)(Builder&, ValueId value, Copy kind);
  std::string wait;            ///< The op that awaits a transfer; empty if transfers block.
  std::string save_generator;  ///< The op that saves the generator's state; empty if no op is replayable.
  std::string fetch;           ///< The ops that stream an input; empty if none can be.
  std::string store;

  /// Records in the framework's own attributes that `clone` repeats `original` for `reader`.
  void (*mark_clone)(Op& original, Op& clone, const Op& reader) = nullptr;

  /// For an executor that reorders ops: makes later readers of `values` wait until `anchor` is computed.
  void (*fence)(Builder&, const std::vector<ValueId>& values, ValueId anchor) = nullptr;
  std::string order_advice;  ///< How to make such an executor keep the file's order.
};

/// For changing a program's inputs and outputs, in a dialect that declares them by ops.
struct InterfaceOps {
  void (*declare_input)(Builder&, ValueId input);
  void (*declare_output)(Builder&, ValueId value, const std::string& name);
  ValueId (*shape_of)(Builder&, ValueId value);

  /// Defines `value` with any contents. `shape` is from `shape_of`, or kNone if the shape is static.
  void (*define_placeholder)(Builder&, ValueId value, ValueId shape);
};

/// Gives a block its backward pass, for those of its inputs that are `wanted`, as the pass `backward` does
/// with no loss.
using BlockDifferentiator = std::function<Program(Program block, const std::vector<bool>& wanted)>;

/// For appending a loss, a backward pass and an update, in a dialect whose programs come without them.
struct TrainingOps {
  ValueId (*sum)(Builder&, const std::vector<ValueId>& terms);
  ValueId (*pack)(Builder&, const std::vector<ValueId>& members);
  std::vector<ValueId> (*unpack)(Builder&, ValueId tuple);
  void (*append_update)(Builder&, const OptimizerSettings&, std::vector<Trainable>);
  AddedLoss (*append_loss)(Builder&, const Program& source, ValueId output, const LossSettings&);
  void (*store_in_scope)(Builder&, ValueId value, const std::string& name);

  /// The gradient rule of an op with blocks. What it captures follows its operands.
  std::vector<ValueId> (*differentiate_blocks)(const GradientCall&, const BlockDifferentiator&);
};

struct Framework {
  const OpTable& ops;

  /// Derives the ops' facts, and the program's inputs and outputs where ops declare them.
  void (*describe)(Program&, const std::vector<OpId>& producers);

  // For TensorBuilder.
  ValueId (*emit)(Builder&, const Primitive&);
  Integers norm_dims;           ///< Of the result of a norm.
  bool counts_on_host = false;  ///< Integer state lives on the host.

  RematOps remat;
  TileOps tiles;
  std::optional<InterfaceOps> interface;
  std::optional<TrainingOps> training;

  /// Boolean attributes that are true for inference. An op is switched if it has the first.
  std::vector<std::string> inference_flags;

  [[nodiscard]] bool overlaps_transfers() const { return !remat.wait.empty(); }
  [[nodiscard]] const std::string& order_advice() const { return remat.order_advice; }

  /// The operands that gradients reach. Nothing if the op has no gradient rule.
  [[nodiscard]] std::optional<std::vector<Slot>> differentiable_operands(const Op& op) const {
    const OpRecord* record = ops.match(op);
    return record == nullptr ? std::nullopt : record->differentiable;
  }

  /// For an input that the builder has been given.
  void declare_input(Builder& builder, ValueId input) const {
    if (interface) interface->declare_input(builder, input);
  }
  void declare_output(Builder& builder, ValueId value, const std::string& name) const {
    if (interface) interface->declare_output(builder, value, name);
    builder.add_output(name, value);
  }
};

const Framework& framework_of(const Program& program);

}  // namespace graphopt
