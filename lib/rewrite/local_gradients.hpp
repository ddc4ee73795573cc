#pragma once

#include "analysis/exchange.hpp"

namespace graphopt {

/// Replaces each averaging all-reduce by what it would give if all `ranks` held this rank's values. Each
/// gradient is then the rank's own, and their mean is what the optimizer got before. The result is prepared.
Program localize_gradients(const Program& program, const GradientExchange& exchange, std::int64_t ranks);

}  // namespace graphopt
