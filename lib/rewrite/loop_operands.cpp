#include "rewrite/loop_operands.hpp"

#include "frameworks/framework.hpp"
#include "frameworks/prepare.hpp"

namespace graphopt {

bool copy_loop_operands(Program& program) {
  // The first operand of an op with blocks is its condition.
  const auto is_loop = [](const Op& op) { return !op.blocks.empty() && op.operands.size() > 1; };
  if (std::ranges::none_of(program.ops, is_loop)) return false;
  std::vector<OpId> last_reader(program.values.size());
  for (OpId id = 0; id < program.op_count(); ++id)
    program.ops[id].for_each_use([&](Slot /*slot*/, ValueId value) { last_reader[value] = id; });
  for (const Output& output : program.outputs) last_reader[output.value] = program.op_count();

  Builder builder(program);
  for (OpId id = 0; id < program.op_count(); ++id) {
    const Op& op = program.ops[id];
    std::vector<ValueId> operands = op.operands;
    builder.set_metadata({.phase = op.metadata.phase});
    for (Slot slot = 1; is_loop(op) && slot < operands.size(); ++slot) {
      if (last_reader[operands[slot]] > id && program.type_of(operands[slot]).is_tensor())
        operands[slot] = framework_of(program).remat.copy(builder, operands[slot], Copy::Local);
    }
    builder.append(op, operands);
  }
  if (builder.program().op_count() == program.op_count()) return false;
  program = std::move(builder).finish();
  prepare(program);
  return true;
}

}  // namespace graphopt
