#include "rewrite/rng_seeds.hpp"

#include "frameworks/framework.hpp"
#include "frameworks/prepare.hpp"

namespace graphopt {

std::optional<Program> seed_random_ops(const Program& program) {
  const Framework& framework = framework_of(program);
  Builder builder(program);
  for (const Op& op : program.ops) builder.append(op, framework.draw_seed(builder, op).value_or(op.operands));
  if (builder.program().op_count() == program.op_count()) return std::nullopt;
  Program seeded = std::move(builder).finish();
  prepare(seeded);
  return seeded;
}

}  // namespace graphopt
