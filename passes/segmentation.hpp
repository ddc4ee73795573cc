#pragma once

// The ways in which the recompute pass divides the forward pass.

#include "passes/rescheduling.hpp"
#include "plan/segments.hpp"

namespace graphopt {

struct Segmentation {
  std::vector<plan::Segment> segments;
  std::string method;                ///< For the summary: "by 11 checkpoints".
  std::vector<ValueId> checkpoints;  ///< Those that the user named.
  bool is_automatic = false;
};

/// Follows the `checkpoints`, `segments`, `every` and `layers` options.
Segmentation divide_forward_pass(Rescheduling& job);

/// Applies `sr`, `refined_ops_patterns` and `no_recompute_segments`, in that order.
void refine(Rescheduling& job, std::vector<plan::Segment>& segments);

}  // namespace graphopt
