#pragma once

#include "ir/program.hpp"
#include "plan/problem.hpp"

namespace graphopt {

/// Fills in `problem.dependencies`. Any order of the ops that respects them gives the same results.
void add_dependencies(const Program& program, plan::Problem& problem);

}  // namespace graphopt
