#include "analysis/phases.hpp"

#include "ir/storages.hpp"

namespace graphopt {
namespace {

bool is_scalar_float(const Program& program, ValueId value) {
  const Type& type = program.type_of(value);
  return is_float(type.element) && !type.is_dynamic() && type.elements() == 1;
}

template <typename Test>
OpId first_op(const Program& program, OpId end, const Test& test) {
  OpId id = 0;
  while (id < end && !test(program.ops[id])) ++id;
  return id;
}

bool has_optimizer(const Program& program) {
  return std::ranges::any_of(program.ops, [](const Op& op) { return op.facts.update.has_value(); });
}

bool is_marked_backward(const Program& program, const Op& op) {
  if (op.metadata.phase) return *op.metadata.phase == Phase::Backward;
  bool reads_gradient = false;
  op.for_each_use([&](Slot /*slot*/, ValueId value) {
    reads_gradient |= program.values[value].origin == Origin::Gradient;
  });
  return reads_gradient || op.metadata.recomputed || op.facts.kind == OpKind::Gradient;
}

// Decomposed gradients are ordinary ops. They start at the gradient of the loss: `ones_like` of an output,
// or of a scalar that no other op reads.
OpId find_gradient_seed(const Program& program, OpId end) {
  std::vector<bool> is_output(program.values.size());
  for (const Output& output : program.outputs) is_output[output.value] = true;
  std::vector<bool> feeds_forward(program.values.size());
  for (OpId id = 0; id < end; ++id) {
    const Op& op = program.ops[id];
    if (op.facts.kind == OpKind::OnesLike || op.is_declaration()) continue;
    op.for_each_use([&](Slot slot, ValueId value) {
      feeds_forward[value] = feeds_forward[value] || reads_contents(op, slot);
    });
  }
  return first_op(program, end, [&](const Op& op) {
    if (op.metadata.phase || op.facts.kind != OpKind::OnesLike) return false;
    const ValueId like = op.operands[0];
    return is_output[like] || (is_scalar_float(program, like) && !feeds_forward[like]);
  });
}

// With no other sign, a scalar first output is a loss, and whatever is computed after it is its backward.
OpId find_end_of_loss(const Program& program) {
  const OpId end = program.op_count();
  if (program.outputs.empty() || (program.outputs.size() == 1 && !has_optimizer(program))) return end;
  const ValueId loss = program.outputs[0].value;
  if (!is_scalar_float(program, loss) || program.values[loss].is_input()) return end;
  OpId id = program.producers()[loss] + 1;
  while (id < end && (program.ops[id].is_declaration() || program.ops[id].metadata.phase)) ++id;
  return id;
}

// The update starts after the last op that computes a gradient, reads the forward pass, or sums gradients.
OpId find_update_begin(const Program& program, OpId backward_begin) {
  enum Source : std::uint8_t { Constant, Activation, Gradient };
  std::vector<Source> source(program.values.size(), Constant);
  for (const ValueId input : program.inputs) {
    if (program.values[input].origin == Origin::Data) source[input] = Activation;
  }
  OpId begin = backward_begin;
  for (OpId id = 0; id < program.op_count(); ++id) {
    const Op& op = program.ops[id];
    if (op.is_declaration() || op.facts.update) continue;
    bool reads_activation = false;
    bool only_gradients = !op.operands.empty();
    op.for_each_use([&](Slot /*slot*/, ValueId value) {
      reads_activation |= source[value] == Activation;
      only_gradients &= source[value] == Gradient;
    });
    const OpKind kind = op.facts.kind;
    const bool accumulates =
        only_gradients && (kind == OpKind::Sum || kind == OpKind::Pack || kind == OpKind::Unpack);
    const bool computes_gradient =
        id >= backward_begin && (kind == OpKind::Gradient || reads_activation || accumulates);
    if (computes_gradient && (kind != OpKind::Pack || reads_activation))
      begin = id + 1;  // an update may pack too
    for (const ValueId result : op.results) {
      if (computes_gradient) source[result] = Gradient;
      if (id < backward_begin && reads_activation) source[result] = Activation;
    }
  }
  return begin;
}

}  // namespace

Phases infer_phases(const Program& program) {
  const OpId end = program.op_count();
  OpId backward_begin = find_gradient_seed(
      program, first_op(program, end, [&](const Op& op) { return is_marked_backward(program, op); }));
  if (backward_begin == end) backward_begin = find_end_of_loss(program);

  const OpId update_begin =
      has_optimizer(program) && backward_begin < end ? find_update_begin(program, backward_begin) : end;

  Phases phases{.backward_begin = backward_begin};
  for (OpId id = 0; id < end; ++id) {
    const Op& op = program.ops[id];
    Phase phase = id < backward_begin ? Phase::Forward : Phase::Backward;
    if (id >= update_begin || op.facts.update) phase = Phase::Update;
    phases.of_op.push_back(op.metadata.phase.value_or(phase));
  }
  return phases;
}

}  // namespace graphopt
