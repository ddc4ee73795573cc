// ATen's activations. The first operand of a gradient is that of the result, and the second is the
// activation's operand or its result.

#include "frameworks/aten/aten.hpp"
#include "frameworks/aten/tiling.hpp"

namespace graphopt::aten {
namespace {

using Curve = Formula (*)(const Lowering&, F);
using Call = const Lowering&;

void add_activation(OpTable& ops, std::string_view name, Curve value, Curve slope) {
  ops.add(name,
          {.lower = elementwise([=](C c) { return value(c, c.in(0)); }), .tiling = tiling::pointwise()});
  ops.add(fmt::format("{}_backward", name),
          {.lower = elementwise([=](C c) { return c.in(0) * slope(c, c.in(1)); }),
           .tiling = tiling::pointwise({{0}})});
}  // NOLINT(clang-analyzer-cplusplus.NewDeleteLeaks): it loses track of a std::function in an aggregate

Formula elu(Call call, F x) {
  const Formula below =
      kernels::call(Function::Expm1, x * call.real("input_scale", 1)) * call.real("alpha", 1);
  return choose(less(0, x), x, below) * call.real("scale", 1);
}

Formula elu_slope(Call call, F x) {
  const double reach = call.real("alpha") * call.real("scale");
  const Formula below = call.flag("is_result") ? x + reach : exp_of(x * call.real("input_scale")) * reach;
  return choose(less(0, x), call.real("scale"), below * call.real("input_scale"));
}

void log_sigmoid_forward(Lowering& call) {
  call.emit.assign(call.out(), log_sigmoid(call.in(0)));
  if (call.out(1).elements() > 0) call.emit.assign(call.out(1), exp_of(magnitude(call.in(0)) * -1));
}

void prelu_backward(Lowering& call) {
  const Formula is_positive = less(0, call.in(1));
  call.emit.assign({{call.out(0), choose(is_positive, call.in(0), call.in(0) * call.in(2))},
                    {call.out(1), choose(is_positive, 0, call.in(0) * call.in(1))}});
}

}  // namespace

void add_activation_ops(OpTable& ops) {
  const TilingRuleMaker linear = tiling::pointwise({{0}});
  // These two gradients choose, so that they block an infinite one too.
  ops.add("relu", {.lower = unary([](F x) { return maximum(x, 0); }), .tiling = tiling::pointwise()});
  ops.add(
      "threshold_backward",
      {.lower = elementwise([](C c) { return choose(at_most(c.in(1), c.real("threshold")), 0, c.in(0)); }),
       .tiling = linear});
  ops.add("hardtanh", {.lower = elementwise(
                           [](C c) { return clamped(c.in(0), c.real("min_val", -1), c.real("max_val", 1)); }),
                       .tiling = tiling::pointwise()});
  ops.add("hardtanh_backward", {.lower = elementwise([](C c) {
                                  return choose(is_between(c.in(1), c.real("min_val"), c.real("max_val")),
                                                c.in(0), 0);
                                }),
                                .tiling = linear});

  add_activation(
      ops, "tanh", [](Call, F x) { return call(Function::Tanh, x); }, [](Call, F y) { return 1 - y * y; });
  add_activation(
      ops, "sigmoid", [](Call, F x) { return sigmoid(x); }, [](Call, F y) { return (1 - y) * y; });
  add_activation(
      ops, "silu", [](Call, F x) { return silu(x); }, [](Call, F x) { return silu_slope(x); });
  add_activation(
      ops, "mish", [](Call, F x) { return mish(x); }, [](Call, F x) { return mish_slope(x); });
  add_activation(ops, "elu", elu, elu_slope);
  add_activation(
      ops, "gelu", [](Call c, F x) { return gelu(x, c.text("approximate") == "tanh"); },
      [](Call c, F x) { return gelu_slope(x, c.text("approximate") == "tanh"); });
  add_activation(
      ops, "hardsigmoid", [](Call, F x) { return clamped(x + 3, 0, 6) / 6; },
      [](Call, F x) { return is_between(x, -3, 3) / 6; });
  add_activation(
      ops, "hardswish", [](Call, F x) { return hard_swish(x); },
      [](Call, F x) { return hard_swish_slope(x); });
  add_activation(
      ops, "leaky_relu",
      [](Call c, F x) { return choose(less(0, x), x, x * c.real("negative_slope", 0.01)); },
      [](Call c, F x) { return choose(less(0, x), 1, c.real("negative_slope")); });
  add_activation(
      ops, "softplus", [](Call c, F x) { return softplus(x, c.real("beta", 1), c.real("threshold", 20)); },
      [](Call c, F x) { return softplus_slope(x, c.real("beta"), c.real("threshold")); });

  ops.add("log_sigmoid_forward", {.lower = log_sigmoid_forward, .tiling = tiling::pointwise()});
  ops.add("log_sigmoid_backward",
          {.lower = elementwise([](C c) { return c.in(0) * sigmoid(c.in(1) * -1); }), .tiling = linear});
  ops.add("hardshrink_backward softshrink_backward",
          {.lower = elementwise(
               [](C c) { return choose(at_most(magnitude(c.in(1)), c.real("lambd")), 0, c.in(0)); })});
  ops.add("_prelu_kernel",
          {.lower = elementwise([](C c) { return choose(less(0, c.in(0)), c.in(0), c.in(0) * c.in(1)); })});
  ops.add("_prelu_kernel_backward", {.lower = prelu_backward});
  ops.add("rrelu_with_noise rrelu_with_noise_", {.facts = {.writes = {1}}});
}

}  // namespace graphopt::aten
