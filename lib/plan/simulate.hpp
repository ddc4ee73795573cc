#pragma once

#include "plan/schedule.hpp"

namespace graphopt::plan {

struct Outcome {
  std::int64_t peak = 0;
  double seconds = 0;  ///< Transfers are left out.
};

/// A quick estimate for comparing schedules. Figures that are reported come from the rewritten program.
Outcome simulate(const Problem& problem, const Schedule& schedule);

/// Wishes, and what they come to.
struct Candidate {
  Candidate() = default;
  Candidate(const Problem& problem, Decisions wishes)
      : decisions(std::move(wishes)), outcome(simulate(problem, make_schedule(problem, decisions))) {}

  Decisions decisions;
  Outcome outcome;
};

/// Keeps as long a tail of the forward pass as leaves the peak where it is. The backward pass frees those
/// tensors first, so recomputing them often costs time and saves nothing.
Candidate keep_tail(const Problem& problem, Candidate candidate);

}  // namespace graphopt::plan
