#pragma once

#include "analysis/phases.hpp"
#include "plan/problem.hpp"

namespace graphopt {

/// For each op, what keeps it in order: any order that respects these gives the same results.
std::vector<plan::Ties> find_ties(const Program& program, const Phases& phases);

}  // namespace graphopt
