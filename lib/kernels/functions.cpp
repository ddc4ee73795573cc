#include "kernels/functions.hpp"

#include <numbers>

namespace graphopt::kernels {
namespace {

constexpr double kCubicWeight = 0.044715;
constexpr double kRootOfTwoOverPi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;

Formula gelu_tanh(F x) {
  return call(Function::Tanh, x * (x * x * (kRootOfTwoOverPi * kCubicWeight) + kRootOfTwoOverPi));
}
Formula normal_cdf(F x) { return call(Function::Erf, x * (1 / std::numbers::sqrt2)) * 0.5 + 0.5; }
Formula mish_gate(F x) { return call(Function::Tanh, call(Function::Log1p, exp_of(x))); }

/// Whether a division that rounds towards zero, and leaves `rest`, has rounded up.
Formula has_rounded_up(F rest, F divisor) {
  return is_true(rest) * (1 - equal(less(rest, 0), less(divisor, 0)));
}

}  // namespace

Formula modulo(F a, F b) {
  const Formula rest(Function::Remainder, {a, b});
  return choose(has_rounded_up(rest, b), rest + b, rest);
}

Formula floor_quotient(F a, F b) {
  const Formula rest(Function::Remainder, {a, b});
  return choose(b, call(Function::Round, (a - rest) / b) - has_rounded_up(rest, b), a / b);
}

Formula sigmoid(F x) { return 1 / (1 + exp_of(x * -1)); }
Formula log_sigmoid(F x) { return minimum(x, 0) - call(Function::Log1p, exp_of(magnitude(x) * -1)); }

Formula softplus(F x, double beta, double threshold) {
  return choose(less(threshold, x * beta), x, call(Function::Log1p, exp_of(x * beta)) / beta);
}
Formula softplus_slope(F x, double beta, double threshold) {
  return choose(less(threshold, x * beta), 1, sigmoid(x * beta));
}

Formula silu(F x) { return x / (1 + exp_of(x * -1)); }
Formula silu_slope(F x) {
  const Formula gate = sigmoid(x);
  return gate * (1 + x * (1 - gate));
}

Formula mish(F x) { return x * mish_gate(x); }
Formula mish_slope(F x) {
  const Formula gate = mish_gate(x);
  return gate + x * sigmoid(x) * (1 - gate * gate);
}

Formula hard_swish(F x) { return x * clamped(x + 3, 0, 6) / 6; }
Formula hard_swish_slope(F x) { return choose(less(x, 3), less(-3, x) * (x / 3 + 0.5), 1); }

Formula gelu(F x, bool by_tanh) { return x * (by_tanh ? gelu_tanh(x) * 0.5 + 0.5 : normal_cdf(x)); }
Formula gelu_slope(F x, bool by_tanh) {
  if (!by_tanh) return normal_cdf(x) + x * exp_of(x * x * -0.5) * (kRootOfTwoOverPi / 2);
  const Formula t = gelu_tanh(x);
  return (1 + t + x * (1 - t * t) * (x * x * (3 * kRootOfTwoOverPi * kCubicWeight) + kRootOfTwoOverPi)) * 0.5;
}

}  // namespace graphopt::kernels
