#include "frameworks/framework.hpp"

#include "frameworks/aten/aten.hpp"
#include "frameworks/paddle/paddle.hpp"
#include "support/assert.hpp"

namespace graphopt {

const Framework& framework_of(const Program& program) {
  return program.dialect == Dialect::Paddle ? paddle::framework() : aten::framework();
}

OptimizerStep read_optimizer_step(const Program& program, const std::vector<OpId>& producers, OpId id) {
  const Op& op = program.ops[id];
  GRAPHOPT_ASSERT(op.facts.update);
  OptimizerStep step{.parameter = op.operands[op.facts.update->parameter],
                     .gradient = op.operands[op.facts.update->gradient],
                     .before_decay = {id, op.facts.update->gradient}};
  const OpRecord* record = framework_of(program).ops.match(op);
  if (record != nullptr && record->read_step != nullptr) {
    record->read_step({program, producers, op, *record}, step);
  } else {
    step.obstacle = aten::kForeignOptimizer;  // every optimizer op of Paddle's has a rule
  }
  return step;
}

}  // namespace graphopt
