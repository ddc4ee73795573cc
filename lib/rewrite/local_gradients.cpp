#include "rewrite/local_gradients.hpp"

#include "frameworks/framework.hpp"
#include "frameworks/prepare.hpp"

namespace graphopt {

Program localize_gradients(const Program& program, const GradientExchange& exchange, std::int64_t ranks) {
  Builder builder(program);
  for (OpId id = 0; id < program.op_count(); ++id) {
    const Op& op = program.ops[id];
    if (!exchange.averages[id]) {
      builder.append(op);
      continue;
    }
    builder.set_metadata(op.metadata);
    framework_of(program).arithmetic().scale_in_place_of(
        builder, op, op.facts.exchange == Exchange::Sum ? static_cast<double>(ranks) : 1);
  }
  Program result = std::move(builder).finish();
  prepare(result);
  return result;
}

}  // namespace graphopt
