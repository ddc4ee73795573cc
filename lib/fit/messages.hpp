#pragma once

// What `fit` says of a plan, and of a budget that it cannot meet.

#include "fit/fitter.hpp"
#include "support/error.hpp"

namespace graphopt {

/// For an outcome that is not met. `note` ends the message.
Error refusal_of(const FitOutcome& outcome, const FitOptions& options, const std::string& note);

/// Notes each GPU's allowance.
void report_allowances(const Program& input, const FitOutcome& outcome, const FitOptions& options,
                       PassLog& log);

/// Counts the least memory that the plan with the lowest peak needs.
void report_least_memory(const Program& lowest, PassLog& log);

/// `bound` is the least time that a plan can add. A tiled one has none.
void summarize_plan(const Program& before, const Program& after, double seconds, double added,
                    std::optional<double> bound, PassLog& log);

/// `program` is as it was before tiling.
std::vector<Remark> explain_fit(const Program& program, const Planner& planner,
                                const plan::Schedule& schedule, const Pinned& pinned,
                                const PassSettings& settings);

void warn_of_estimated_scratch(const Program& program, std::int64_t budget, PassLog& log);

}  // namespace graphopt
