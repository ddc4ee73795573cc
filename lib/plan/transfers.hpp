#pragma once

#include "plan/schedule.hpp"

namespace graphopt::plan {

/// Moves each fetch up to where the `distance`-th earlier group of fetches is needed, or to the start of the
/// backward pass. A group is the fetches that one op waits for.
Schedule prefetch(const Problem& problem, const Schedule& schedule, std::size_t distance);

}  // namespace graphopt::plan
