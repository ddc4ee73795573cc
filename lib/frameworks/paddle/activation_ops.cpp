// Paddle's functions of one operand, each with its derivative.

#include <numbers>

#include "frameworks/paddle/paddle.hpp"
#include "frameworks/paddle/tiling.hpp"

namespace graphopt::paddle {
namespace {

/// What a gradient op is given of the operand `x` and the result `y`, which is one or both.
struct Point {
  const Lowering& call;

  [[nodiscard]] Formula x() const { return call.in(0); }
  [[nodiscard]] Formula y() const { return named(call, "out"); }
  [[nodiscard]] double operator[](std::string_view attribute) const { return call.real(attribute); }
};
using P = const Point&;

struct Curve {
  const char* name;
  Formula (*value)(P);
  Formula (*slope)(P);
  bool tiles = false;
};

template <Function kFunction>
Formula of_x(P p) {
  return call(kFunction, p.x());
}
Formula flat(P /*p*/) { return 0; }
Formula one_less_square(P p) { return 1 - power(p.x(), 2); }
Formula is_beyond_threshold(P p) { return less(p["threshold"], magnitude(p.x())); }

/// x where it is positive, and otherwise an exponential that falls to -`depth` over `width`.
Formula exponential_unit(F x, double depth, double width = 1) {
  return choose(less(0, x), x, call(Function::Expm1, x / width) * depth);
}

Formula logit(P p) {
  const Formula chance = p["eps"] > 0 ? clamped(p.x(), p["eps"], 1 - p["eps"]) : p.x();
  return log_of(chance / (1 - chance));
}

Formula round_to_decimals(P p) {
  const double scale = std::pow(10.0, p.call.real("decimals", 0));
  return call(Function::Round, p.x() * scale) / scale;
}

void add_curves(OpTable& ops, std::initializer_list<Curve> curves) {
  for (const Curve& curve : curves) {
    ops.add(curve.name, {.lower = elementwise([=](C c) { return curve.value({c}); }),
                         .tiling = curve.tiles ? TilingRuleMaker(tiling::pointwise) : nullptr});
    ops.add(fmt::format("{}_grad", curve.name),
            {.lower = elementwise([=](C c) { return named(c, "out_grad") * curve.slope({c}); })});
  }
}

void add_functions(OpTable& ops) {
  using enum Function;
  add_curves(
      ops,
      {
          {"abs", of_x<Absolute>, [](P p) { return sign_of(p.x()); }, true},
          {"square", [](P p) { return power(p.x(), 2); }, [](P p) { return p.x() * 2; }, true},
          {"pow", [](P p) { return power(p.x(), p["y"]); },
           [](P p) { return p["y"] == 0 ? 0 : power(p.x(), p["y"] - 1) * p["y"]; }, true},
          {"sqrt", of_x<Sqrt>, [](P p) { return 0.5 / p.y(); }, true},
          {"rsqrt", [](P p) { return 1 / sqrt_of(p.x()); }, [](P p) { return power(p.y(), 3) * -0.5; }, true},
          {"reciprocal", [](P p) { return 1 / p.x(); }, [](P p) { return power(p.y(), 2) * -1; }},
          {"exp", of_x<Exp>, [](P p) { return p.y(); }, true},
          {"expm1", of_x<Expm1>, [](P p) { return p.y() + 1; }},
          {"log", of_x<Log>, [](P p) { return 1 / p.x(); }, true},
          {"log1p", of_x<Log1p>, [](P p) { return 1 / (1 + p.x()); }, true},
          {"log2", [](P p) { return log_of(p.x()) / std::numbers::ln2; },
           [](P p) { return std::numbers::log2e / p.x(); }},
          {"log10", [](P p) { return log_of(p.x()) / std::numbers::ln10; },
           [](P p) { return std::numbers::log10e / p.x(); }},
          {"logit", logit,
           [](P p) {
             return choose(is_between(p.x(), p["eps"], 1 - p["eps"]), 1 / (p.x() * (1 - p.x())), 0);
           }},
          {"erf", of_x<Erf>,
           [](P p) { return exp_of(power(p.x(), 2) * -1) * (2 * std::numbers::inv_sqrtpi); }, true},
          {"sin", of_x<Sin>, of_x<Cos>, true},
          {"cos", of_x<Cos>, [](P p) { return call(Sin, p.x()) * -1; }, true},
          {"tan", of_x<Tan>, [](P p) { return 1 + power(call(Tan, p.x()), 2); }},
          {"asin", of_x<Asin>, [](P p) { return 1 / sqrt_of(one_less_square(p)); }},
          {"acos", of_x<Acos>, [](P p) { return -1 / sqrt_of(one_less_square(p)); }},
          {"atan", [](P p) { return arctangent(p.x()); }, [](P p) { return 1 / (1 + power(p.x(), 2)); }},
          {"sinh", of_x<Sinh>, of_x<Cosh>},
          {"cosh", of_x<Cosh>, of_x<Sinh>},
          {"tanh", of_x<Tanh>, [](P p) { return 1 - power(p.y(), 2); }, true},
          {"asinh", of_x<Asinh>, [](P p) { return 1 / sqrt_of(1 + power(p.x(), 2)); }},
          {"acosh", of_x<Acosh>, [](P p) { return 1 / sqrt_of(power(p.x(), 2) - 1); }},
          {"atanh", of_x<Atanh>, [](P p) { return 1 / one_less_square(p); }},
          {"floor", of_x<Floor>, flat},
          {"ceil", [](P p) { return ceiling(p.x()); }, flat},
          {"trunc", [](P p) { return truncated(p.x()); }, flat},
          {"round", round_to_decimals, flat},
      });
}

void add_activations(OpTable& ops) {
  add_curves(
      ops,
      {
          {"relu6", [](P p) { return clamped(p.x(), 0, 6); }, [](P p) { return is_between(p.y(), 0, 6); }},
          {"leaky_relu", [](P p) { return choose(less(p.x(), 0), p.x() * p["negative_slope"], p.x()); },
           [](P p) { return choose(less(0, p.x()), 1, p["negative_slope"]); }, true},
          {"thresholded_relu",
           [](P p) { return choose(less(p["threshold"], p.x()), p.x(), p.call.real("value", 0)); },
           [](P p) { return less(p["threshold"], p.x()); }},
          {"elu", [](P p) { return exponential_unit(p.x(), p["alpha"]); },
           [](P p) { return choose(less(0, p.x()), 1, exp_of(p.x()) * p["alpha"]); }},
          {"celu", [](P p) { return exponential_unit(p.x(), p["alpha"], p["alpha"]); },
           [](P p) { return choose(less(0, p.x()), 1, exp_of(p.x() / p["alpha"])); }},
          {"selu", [](P p) { return exponential_unit(p.x(), p["alpha"]) * p["scale"]; },
           [](P p) { return choose(less(0, p.y()), p["scale"], p.y() + p["alpha"] * p["scale"]); }},
          {"sigmoid", [](P p) { return sigmoid(p.x()); }, [](P p) { return p.y() * (1 - p.y()); }, true},
          {"logsigmoid", [](P p) { return log_sigmoid(p.x()); }, [](P p) { return sigmoid(p.x() * -1); }},
          {"hardsigmoid", [](P p) { return clamped(p.x() * p["slope"] + p["offset"], 0, 1); },
           [](P p) { return is_between(p.y(), 0, 1) * p["slope"]; }},
          {"silu", [](P p) { return silu(p.x()); }, [](P p) { return silu_slope(p.x()); }, true},
          {"swish", [](P p) { return silu(p.x()); }, [](P p) { return silu_slope(p.x()); }, true},
          {"hardswish", [](P p) { return hard_swish(p.x()); }, [](P p) { return hard_swish_slope(p.x()); },
           true},
          {"mish", [](P p) { return mish(p.x()); }, [](P p) { return mish_slope(p.x()); }},
          {"gelu", [](P p) { return gelu(p.x(), p.call.flag("approximate")); },
           [](P p) { return gelu_slope(p.x(), p.call.flag("approximate")); }, true},
          {"softplus", [](P p) { return softplus(p.x(), p["beta"], p["threshold"]); },
           [](P p) { return softplus_slope(p.x(), p["beta"], p["threshold"]); }, true},
          {"softsign", [](P p) { return p.x() / (1 + magnitude(p.x())); },
           [](P p) { return 1 / power(1 + magnitude(p.x()), 2); }},
          {"hardtanh", [](P p) { return clamped(p.x(), p["t_min"], p["t_max"]); },
           [](P p) { return is_between(p.x(), p["t_min"], p["t_max"]); }},
          {"hardshrink", [](P p) { return p.x() * is_beyond_threshold(p); }, is_beyond_threshold},
          {"softshrink", [](P p) { return p.x() - clamped(p.x(), -p["threshold"], p["threshold"]); },
           is_beyond_threshold},
          {"tanh_shrink", [](P p) { return p.x() - of_x<Function::Tanh>(p); },
           [](P p) { return power(of_x<Function::Tanh>(p), 2); }},
      });
}

/// PReLU's slopes, or their gradient, so that they broadcast to the operand.
View as_slopes(const Lowering& call, const View& alpha) {
  if (!alpha || call.text("mode") == "element") return alpha;
  return alpha.elements() == 1 ? alpha.reshaped({})
                               : along(alpha, call.in(0), call.text("data_format").ends_with('C') ? -1 : 1);
}

void prelu_grad(Lowering& call) {
  const Formula is_positive = less(0, call.in(0));
  store_gradient(call, call.out(0), choose(is_positive, call.in(2), call.in(2) * as_slopes(call, call.in(1))),
                 call.in(2));
  store_gradient(call, as_slopes(call, call.out(1)), choose(is_positive, 0, call.in(2) * call.in(0)),
                 call.in(2));
}

/// SwiGLU's gate and value, or their gradients: two tensors, or the halves of one.
std::pair<View, View> gate_and_value(const Lowering& call, const View& first, const View& second) {
  if (call.optional(1) || !first) return {first, second};
  const Index half = first.dim(-1) / 2;
  return {first.sliced(-1, 0, half), first.sliced(-1, half, half)};
}

Formula swiglu(Lowering& call) {
  const auto [gate, value] = gate_and_value(call, call.in(0), call.optional(1));
  return silu(gate) * value;
}

void swiglu_grad(Lowering& call) {
  const auto [gate, value] = gate_and_value(call, call.in(0), call.optional(1));
  const auto [of_gate, of_value] = gate_and_value(call, call.out(0), call.out(1));
  store_gradient(call, of_gate, call.in(2) * value * silu_slope(gate), call.in(2));
  store_gradient(call, of_value, call.in(2) * silu(gate), call.in(2));
}

ValueId zero_gradient(Builder& builder, const Op& /*op*/, ValueId gradient, const Type& /*type*/) {
  return TensorBuilder(builder).full_like(gradient, 0);
}

}  // namespace

void add_activation_ops(OpTable& ops) {
  add_functions(ops);
  add_activations(ops);
  ops.add("sign",
          {.lower = unary(sign_of), .tiling = tiling::pointwise, .gradient = first_gradient(zero_gradient)});
  ops.add("relu", {.lower = unary([](F x) { return maximum(x, 0); }), .tiling = tiling::pointwise});
  ops.add("relu_grad", {.lower = elementwise([](C c) { return choose(less(0, c.in(0)), c.in(1), 0); })});
  ops.add("prelu", {.lower = elementwise([](C c) {
                      return choose(less(0, c.in(0)), c.in(0), c.in(0) * as_slopes(c, c.in(1)));
                    })});
  ops.add("prelu_grad", {.lower = prelu_grad});
  ops.add("swiglu", {.lower = elementwise(swiglu)});
  ops.add("swiglu_grad", {.lower = swiglu_grad});
}

}  // namespace graphopt::paddle
