// Paddle's ops that reduce or scan along axes, and their gradients.

#include "frameworks/paddle/paddle.hpp"
#include "frameworks/paddle/tiling.hpp"

namespace graphopt::paddle {
namespace {

/// They are an attribute, or else the last operand.
Dims axes_of(const Lowering& call) {
  if (call.flag("reduce_all") || call.flag("asvector")) return {};
  if (call.attribute("axis") != nullptr) return call.integers("axis");
  return named(call, "axis") ? call.whole_numbers(static_cast<Slot>(call.op.operands.size() - 1)) : Dims();
}

/// A gradient op's operand that is reduced, so that it broadcasts to the result.
View spread(Lowering& call, std::string_view operand) {
  return with_axes(named(call, operand), call.out(), axes_of(call));
}

LoweringRule reducing(Reduction reduction) {
  return [=](Lowering& call) {
    reduce_over(call.emit, call.out(), as_terms_of(call.emit, call.in(0), call.out().element), call.in(0),
                axes_of(call), reduction);
  };
}

void mean(Lowering& call) { sum_over(call.emit, call.out(), call.in(0), call.in(0), axes_of(call), true); }

double share_of_each(Lowering& call) {
  return static_cast<double>(named(call, "out_grad").elements()) / static_cast<double>(call.out().elements());
}

/// Tied elements each get the whole gradient, or share it.
LoweringRule extreme_grad(bool shares) {
  return [=](Lowering& call) {
    const Formula is_extreme = equal(call.in(0), spread(call, "out"));
    const Formula ties = shares ? Formula(call.emit.summed(is_extreme, spread(call, "out").shape())) : 1;
    call.emit.assign(call.out(), choose(is_extreme, spread(call, "out_grad") / ties, 0));
  };
}

// The product of the others, found without dividing by a zero.
void prod_grad(Lowering& call) {
  const View x = call.in(0);
  const View zeros = call.emit.summed(equal(x, 0), spread(call, "out").shape());
  const View rest = call.emit.scratch(zeros.shape(), precision_for(x.element));
  call.emit.reduce({{rest, choose(x, x, 1)}}, Reduction::Product);
  call.emit.assign(call.out(),
                   choose(equal(zeros, equal(x, 0)), spread(call, "out_grad") * rest / choose(x, x, 1), 0));
}

void logsumexp(Lowering& call) {
  const auto [largest, rest] = log_sum_exp(call.emit, call.in(0), axes_of(call));
  call.emit.assign(call.out().reshaped(rest.shape()), largest + rest);
}

void p_norm_grad(Lowering& call) {
  const double order = call.real("porder", 2);
  const View x = call.in(0);
  const View norm = spread(call, "out");
  Formula weight = order == 0 ? 0 : choose(norm, power(magnitude(x) / norm, order - 1), 0);
  if (std::isinf(order))
    weight = equal(magnitude(x), norm) / call.emit.summed(equal(magnitude(x), norm), norm.shape());
  call.emit.assign(call.out(), choose(x, spread(call, "out_grad") * sign_of(x) * weight, 0));
}

LoweringRule position_of(Reduction reduction) {
  return [=](Lowering& call) {
    const bool flattens = call.flag("flatten");
    find_extreme(call.emit, {}, call.out(),
                 flattens ? call.in(0).reshaped({call.in(0).elements()}) : call.in(0),
                 flattens ? 0 : call.whole_number(1), reduction);
  };
}

/// The gradient of a running sum is one from the other end.
void cumsum(Lowering& call, Slot operand, bool is_gradient) {
  Emitter& emit = call.emit;
  const Dims shape = call.flag("flatten") ? Dims{call.out().elements()} : call.result_shape();
  const Index axis = call.flag("flatten") ? 0 : call.whole_number(operand + 1);
  const Resampling turning = flipping(call.flag("reverse") != is_gradient ? Dims{axis} : Dims());
  const View sums = emit.scratch(shape, call.out().element);
  resample(emit, turning, sums, emit.contiguous(call.in(operand), sums.element).reshaped(shape));
  scan(emit, sums, sums, axis, Reduction::Sum);
  const View shifted = call.flag("exclusive") ? emit.scratch(shape, sums.element) : sums;
  if (call.flag("exclusive"))
    pad_with(emit, shifted.at_least_vector().moved(axis, -1), sums.at_least_vector().moved(axis, -1), {1}, 0);
  resample(emit, turning, call.out().reshaped(shape), shifted);
}

void cumprod(Lowering& call) {
  require(!call.flag("exclusive") && !call.flag("reverse"), "exclusive or reverse");
  scan(call.emit, call.out(), call.in(0), call.integer("dim"), Reduction::Product);
}

void clip_by_norm(Lowering& call) {
  const View squares = call.emit.summed(power(call.in(0), 2), {});
  const double limit = call.real("max_norm");
  call.emit.assign(call.out(), call.in(0) * (limit / maximum(sqrt_of(squares), limit)));
}

}  // namespace

void add_reduction_ops(OpTable& ops) {
  const auto add_gradient = [&](std::string_view names, Formula (*formula)(Lowering&)) {
    ops.add(names, {.lower = [=](C c) { c.emit.assign(c.out(), formula(c)); }});
  };
  ops.add("sum", {.lower = reducing(Reduction::Sum), .tiling = tiling::sum});
  add_gradient("sum_grad", [](C c) { return Formula(spread(c, "out_grad")); });
  ops.add("mean", {.lower = mean, .tiling = tiling::reduction});
  ops.add("mean_all", {.lower = mean});
  add_gradient("mean_grad mean_all_grad", [](C c) { return spread(c, "out_grad") * share_of_each(c); });
  ops.add("reduce_as", {.lower = [](C c) { store_gradient(c, c.out(), c.in(0), c.in(0)); }});
  ops.add("prod", {.lower = reducing(Reduction::Product)});
  ops.add("prod_grad", {.lower = prod_grad});

  ops.add("max", {.lower = reducing(Reduction::Maximum), .tiling = tiling::reduction});
  ops.add("amax", {.lower = reducing(Reduction::Maximum)});
  ops.add("min amin", {.lower = reducing(Reduction::Minimum)});
  ops.add("max_grad min_grad", {.lower = extreme_grad(false)});
  ops.add("amax_grad amin_grad", {.lower = extreme_grad(true)});
  ops.add("argmax", {.lower = position_of(Reduction::Maximum)});
  ops.add("argmin", {.lower = position_of(Reduction::Minimum)});
  ops.add("any", {.lower = [](C c) {
            reduce_over(c.emit, c.out(), is_true(c.in(0)), c.in(0), axes_of(c), Reduction::Sum);
          }});
  ops.add("all", {.lower = [](C c) {
            reduce_over(c.emit, c.out(), is_true(c.in(0)), c.in(0), axes_of(c), Reduction::Product);
          }});

  ops.add("logsumexp", {.lower = logsumexp, .tiling = tiling::reduction});
  add_gradient("logsumexp_grad",
               [](C c) { return spread(c, "out_grad") * exp_of(c.in(0) - spread(c, "out")); });
  ops.add("p_norm frobenius_norm",
          {.lower = [](C c) { p_norm(c.emit, c.out(), c.in(0), c.in(0), axes_of(c), c.real("porder", 2)); }});
  ops.add("p_norm_grad frobenius_norm_grad", {.lower = p_norm_grad});
  ops.add("squared_l2_norm",
          {.lower = [](C c) { sum_over(c.emit, c.out(), power(c.in(0), 2), c.in(0), {}, false); }});
  add_gradient("squared_l2_norm_grad", [](C c) { return c.in(0) * c.scalar(1) * 2; });
  ops.add("clip_by_norm", {.lower = clip_by_norm});

  ops.add("cumsum", {.lower = [](C c) { cumsum(c, 0, false); }});
  ops.add("cumsum_grad", {.lower = [](C c) { cumsum(c, 1, true); }});
  ops.add("cumprod", {.lower = cumprod});
}

}  // namespace graphopt::paddle
