#pragma once

#include <optional>

#include "ir/program.hpp"
#include "plan/schedule.hpp"

namespace graphopt {

struct ApplyOptions {
  bool fences = true;         ///< Keep an executor that reorders ops from running added ones early.
  bool host_to_host = false;  ///< Spell transfers for a machine without a device.
};

/// The one place that clones, copies and rewires. The result is prepared.
Program apply_schedule(const Program& program, const plan::Problem& problem, const plan::Schedule& schedule,
                       const ApplyOptions& options);

/// Gives each random op that can take a seed one of its own, drawn afresh every step, which makes the op
/// repeatable. The masks follow the same distribution but are other draws. Nothing if no op can take one.
std::optional<Program> seed_random_ops(const Program& program);

}  // namespace graphopt
