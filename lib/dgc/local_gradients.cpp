#include "dgc/dgc.hpp"
#include "frameworks/prepare.hpp"
#include "frameworks/tensor_builder.hpp"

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
    const double factor = op.facts.exchange == Exchange::Sum ? static_cast<double>(ranks) : 1;
    TensorBuilder(builder).scale_instead_of(op, factor);
  }
  return finish_rewrite(std::move(builder));
}

}  // namespace graphopt
