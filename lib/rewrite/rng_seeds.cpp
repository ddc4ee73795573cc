#include "frameworks/framework.hpp"
#include "frameworks/prepare.hpp"
#include "rewrite/apply.hpp"

namespace graphopt {

std::optional<Program> seed_random_ops(const Program& program) {
  Builder builder(program);
  for (Op op : program.ops) {
    const OpRecord* record =
        op.facts.effect == Effect::Random ? framework_of(program).ops.match(op) : nullptr;
    if (record != nullptr && record->add_seed != nullptr) record->add_seed(builder, op);
    builder.append(std::move(op));
  }
  if (builder.program().op_count() == program.op_count()) return std::nullopt;
  return finish_rewrite(std::move(builder));
}

}  // namespace graphopt
