// Fused attention: PyTorch's kernel for the CPU, and its three for CUDA.

#include "frameworks/aten/aten.hpp"
#include "frameworks/aten/tiling.hpp"
#include "ir/polynomial.hpp"

namespace graphopt::aten {
namespace {

/// Where a kernel has what the others have elsewhere.
struct Slots {
  Slot mask = kNone;
  Slot seed = kNone;
  Slot output = 0;  ///< The log-sum-exp follows it.
};

Attention attention_of(const Lowering& call, Slot query, const View& mask, const View& output, View log_sum,
                       const View& seed) {
  const View queries = call.in(query);
  // One kernel gives it a last axis of 1, one pads it, and one may leave it empty.
  if (log_sum.rank == 4) log_sum = log_sum.selected(3, 0);
  log_sum = log_sum.elements() == 0 ? View() : log_sum.sliced(2, 0, queries.dim(2));
  const double dropout = call.real("dropout_p", 0);
  require(dropout == 0 || seed, "dropout without a seed");
  return {queries,
          call.in(query + 1),
          call.in(query + 2),
          mask,
          output,
          log_sum,
          call.real("scale", 1 / std::sqrt(static_cast<double>(queries.dim(-1)))),
          call.flag("is_causal"),
          dropout,
          dropout == 0 ? View() : seed.at_least_vector().selected(0, 0)};
}

LoweringRule forward(Slots slots) {
  return [=](Lowering& call) {
    require(!call.flag("return_debug_mask"), "a debug mask");
    for (Slot slot = 1; slot < call.op.results.size(); ++slot) {
      if (call.out(slot)) call.emit.assign(call.out(slot), 0);
    }
    const Attention attention =
        attention_of(call, 0, call.optional(slots.mask), call.out(0), call.out(1), call.out(slots.seed));
    if (attention.seed) call.emit.draw_seed(attention.seed, call.stream());
    attend(call.emit, attention);
  };
}

// Sizes that are dynamic become operands, which moves flash attention's seed. It is second from the end.
LoweringRule backward(Slots slots, bool has_seed_last = false) {
  return [=](Lowering& call) {
    const Slot seed = has_seed_last ? static_cast<Slot>(call.op.operands.size() - 2) : slots.seed;
    const Attention attention = attention_of(call, 1, call.optional(slots.mask), call.in(slots.output),
                                             call.in(slots.output + 1), call.optional(seed));
    attention_gradient(call.emit, attention, call.in(0),
                       {call.out(0), call.out(1), call.out(2), call.out(3)});
  };
}

// The queries' gradient is summed in float32. Shared keys and values first get a gradient for each head.
Polynomial flash_backward_scratch(const OpContext& call) {
  if (call.op.operands.size() < 3) return 0;
  const Type& queries = call.type(call.op.operands[1]);
  const Type& keys = call.type(call.op.operands[2]);
  if (queries.dims.size() != 4 || keys.dims.size() != 4 || keys.dims[1] < 1) return 0;
  const std::int64_t group = queries.dims[1] / keys.dims[1];
  return elements_formula(queries) * 4 +
         elements_formula(keys) * static_cast<double>(group > 1 ? 4 * group : 0);
}

}  // namespace

void add_attention_ops(OpTable& ops) {
  ops.add("_scaled_dot_product_flash_attention_for_cpu",
          {.queries = 0, .lower = forward({.mask = 3}), .tiling = tiling::attention});
  ops.add("_scaled_dot_product_flash_attention_for_cpu_backward",
          {.queries = 1, .lower = backward({.mask = 6, .output = 4}), .tiling = tiling::attention_backward});
  const auto add_for_gpus = [&](const std::string& name, const LoweringRule& there, const LoweringRule& back,
                                decltype(OpRecord::scratch) scratch = nullptr) {
    ops.add(name, {.queries = 0, .lower = there, .tiling = tiling::card_attention});
    ops.add(name + "_backward",
            {.scratch = scratch, .queries = 1, .lower = back, .tiling = tiling::card_attention_backward});
  };
  add_for_gpus("_scaled_dot_product_flash_attention", forward({.seed = 6}), backward({.output = 4}, true),
               flash_backward_scratch);
  add_for_gpus("_scaled_dot_product_efficient_attention", forward({3, 2}), backward({4, 7, 5}));
  add_for_gpus("_scaled_dot_product_cudnn_attention", forward({3, 6}), backward({8, 6, 4}));
}

}  // namespace graphopt::aten
