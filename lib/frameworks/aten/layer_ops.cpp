// ATen's matrix products and losses.

#include "frameworks/aten/aten.hpp"
#include "frameworks/aten/tiling.hpp"

namespace graphopt::aten {
namespace {

void addmm_into(Lowering& call, const View& output) {
  const auto factor = [&](std::string_view name) {
    return is_float(output.element) ? call.real(name, 1) : std::trunc(call.real(name, 1));
  };
  call.emit.assign(output, factor("beta") == 0 ? Formula(0) : call.in(0) * factor("beta"));
  matmul(call.emit, output, call.in(1), call.in(2), factor("alpha"), 1);
}

void addmm_out(Lowering& call) {
  addmm_into(call, call.in(3));
  call.set(0, call.in(3));
}

void grouped_mm(Lowering& call) {
  require(!call.optional(3), "a bias");
  grouped_matmul(call.emit, call.out(), call.in(0), call.in(1), call.optional(2));
}

constexpr Index kNoReduction = 0;
constexpr Index kMeanReduction = 1;

/// Scores are [rows, classes, ...], or one row alone.
View as_rows(const View& scores) { return scores.rank == 1 ? scores.unsqueezed(0) : scores; }

void nll_loss(Lowering& call) {
  const Labels labels{call.in(1).at_least_vector(), call.optional(2), call.integer("ignore_index")};
  const Index reduction = call.integer("reduction");
  likelihood_loss(call.emit, reduction == kNoReduction ? call.out().at_least_vector() : call.out(),
                  call.out(1), as_rows(call.in(0)), labels, reduction == kMeanReduction);
  if (reduction == kNoReduction && call.in(0).rank > 1) call.emit.assign(call.out(1), 0);
}

void nll_loss_backward(Lowering& call) {
  const Labels labels{call.in(2).at_least_vector(), call.optional(3), call.integer("ignore_index")};
  likelihood_gradient(call.emit, as_rows(call.out()), labels,
                      call.integer("reduction") == kMeanReduction ? call.in(0) / call.in(4) : call.in(0));
}

void mse_loss(Lowering& call) {
  const Formula squares = power(call.in(0) - call.in(1), 2);
  const Index reduction = call.integer("reduction", kMeanReduction);
  if (reduction == kNoReduction) return call.emit.assign(call.out(), squares);
  const View like = call.in(0).broadcast(broadcast_dims(call.in(0).shape(), call.in(1).shape()));
  sum_over(call.emit, call.out(), squares, like, {}, reduction == kMeanReduction);
}

Formula mse_loss_backward(Lowering& call) {
  const double count =
      call.integer("reduction") == kMeanReduction ? static_cast<double>(call.in(1).elements()) : 1;
  return (call.in(1) - call.in(2)) * (2 / count) * call.in(0);
}

}  // namespace

void add_layer_ops(OpTable& ops) {
  ops.add("mm bmm", {.lower = [](C c) { matmul(c.emit, c.out(), c.in(0), c.in(1)); },
                     .tiling = tiling::spelt("*mk *kn *mn", {{0}, {1}})});
  ops.add("addmm", {.lower = [](C c) { addmm_into(c, c.out()); }, .tiling = tiling::addmm});
  ops.add("addmm.out",
          {.lower = addmm_out, .decompose = {tiling::fused_sum_as_product, "c.addmm_(a, b) is c += a @ b"}});
  ops.add("baddbmm", {.lower = [](C c) { addmm_into(c, c.out()); }});
  ops.add("bitsandbytes::gemm_4bit", {.tiling = tiling::packed_product});
  ops.add("_grouped_mm graphopt::grouped_mm", {.lower = grouped_mm});

  ops.add("nll_loss_forward",
          {.lower = nll_loss,
           .tiling = tiling::nll_loss,
           .decompose = {tiling::mean_loss_as_sum,
                         "a mean nll_loss is the summed loss divided by the weight of its labels"}});
  ops.add("nll_loss_backward", {.lower = nll_loss_backward, .tiling = tiling::nll_loss_backward});
  ops.add("nll_loss2d_forward", {.lower = nll_loss});
  ops.add("nll_loss2d_backward", {.lower = nll_loss_backward});
  ops.add("mse_loss", {.lower = mse_loss});
  ops.add("mse_loss_backward", {.lower = elementwise(mse_loss_backward)});
}  // NOLINT(clang-analyzer-cplusplus.NewDeleteLeaks): it loses track of a std::function in an aggregate

}  // namespace graphopt::aten
