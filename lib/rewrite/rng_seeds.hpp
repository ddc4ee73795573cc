#pragma once

#include <optional>

#include "ir/program.hpp"

namespace graphopt {

/// Gives each random op that can take a seed one of its own, drawn afresh every step, which makes the op
/// repeatable. The masks follow the same distribution but are other draws. Nothing if no op can take one.
std::optional<Program> seed_random_ops(const Program& program);

}  // namespace graphopt
