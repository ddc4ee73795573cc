#pragma once

// Says why a plan keeps, recomputes or offloads the values that the user asks about.

#include "plan/legalize.hpp"
#include "rewrite/pass_result.hpp"

namespace graphopt {

/// The pass's own rule for a value that it was free to decide on, or nothing if cost decided.
using PlanningRule = std::function<std::string(ValueId value, plan::Decision decision)>;

/// `problem` is `program` as the planner saw it.
std::vector<Remark> explain_plan(const Program& program, const plan::Problem& problem,
                                 const plan::Schedule& schedule, const PassSettings& settings,
                                 const PlanningRule& rule);

}  // namespace graphopt
