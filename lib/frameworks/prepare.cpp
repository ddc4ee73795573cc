#include "frameworks/prepare.hpp"

#include "frameworks/framework.hpp"
#include "ir/sizing.hpp"
#include "ir/verifier.hpp"

namespace graphopt {

void prepare(Program& program) {
  const Framework& framework = framework_of(program);
  framework.describe(program);
  verify_structure(program);
  std::vector<OpId> producers;
  bind_sizes(program, [&](const Op& op, Slot slot, Type& type) {
    if (producers.empty()) producers = program.producers();
    framework.size_result(program, producers, op, slot, type);
  });
  for (Op& op : program.ops) op.facts.flops = framework.flops(program, op);
}

Program mask_replay(const Program& program, const Op& op) {
  Program frame{.envelope = {.format = program.envelope.format}};
  const auto stand_in = [&](ValueId& value, bool is_input) {
    if (value == kNone) return;
    frame.values.push_back({.name = std::to_string(frame.values.size()),
                            .type = frame.types.intern(program.type_of(value)),
                            .sized = frame.types.intern(program.sized_type_of(value)),
                            .origin = is_input ? Origin::Data : Origin::Temporary});
    value = static_cast<ValueId>(frame.values.size() - 1);
    if (is_input) frame.inputs.push_back(value);
  };
  Op alone = op;
  for (ValueId& operand : alone.operands) stand_in(operand, true);
  for (Slot slot = 0; slot < alone.results.size(); ++slot)
    stand_in(alone.results[slot], slot == op.facts.mask);

  Builder builder(frame);
  const ValueId result = framework_of(program).apply_mask(builder, alone);
  Program replay = std::move(builder).finish();
  framework_of(program).describe(replay);
  infer_sizes(replay);
  replay.inputs = frame.inputs;
  replay.outputs = {{"result", result}};
  return replay;
}

}  // namespace graphopt
