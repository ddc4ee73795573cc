#pragma once

// Functions of one element that both dialects have. A slope is a derivative.

#include "kernels/formula.hpp"

namespace graphopt::kernels {

inline Formula is_true(F x) { return 1 - equal(x, 0); }
inline Formula is_nan(F x) { return 1 - equal(x, x); }
inline Formula is_infinite(F x) { return equal(magnitude(x), HUGE_VAL); }
inline Formula sign_of(F x) { return less(0, x) - less(x, 0); }
inline Formula ceiling(F x) { return floor_of(x * -1) * -1; }
inline Formula truncated(F x) { return choose(less(x, 0), ceiling(x), floor_of(x)); }
inline Formula clamped(F x, F low, F high) { return minimum(maximum(x, low), high); }
inline Formula is_between(F x, F low, F high) { return less(low, x) * less(x, high); }
inline Formula arctangent(F x) { return {Function::Atan2, {x, 1}}; }

/// Every bit of a whole number flipped, or a boolean's negation.
inline Formula complement(const View& x) { return (x.element == Element::Bool ? 1 : -1) - x; }

/// From the nearer end, so that both ends are exact.
inline Formula interpolated(F from, F to, F share) {
  return choose(less(share, 0.5), from + share * (to - from), to - (1 - share) * (to - from));
}

/// Python's % and //.
Formula modulo(F a, F b);
Formula floor_quotient(F a, F b);

Formula sigmoid(F x);
Formula log_sigmoid(F x);
Formula softplus(F x, double beta, double threshold);
Formula softplus_slope(F x, double beta, double threshold);
Formula silu(F x);
Formula silu_slope(F x);
Formula mish(F x);
Formula mish_slope(F x);
Formula hard_swish(F x);
Formula hard_swish_slope(F x);
Formula gelu(F x, bool by_tanh);
Formula gelu_slope(F x, bool by_tanh);

}  // namespace graphopt::kernels
