#pragma once

// The ways in which the recompute pass divides the forward pass.

#include "plan/segments.hpp"
#include "remat/context.hpp"

namespace graphopt {

struct Segmentation {
  plan::Segments segments;
  std::string method;                ///< For the summary: "by 11 checkpoints".
  std::vector<ValueId> checkpoints;  ///< Those that the user named.
  bool is_automatic = false;
};

/// Follows the `checkpoints`, `segments`, `every` and `layers` options.
Segmentation divide_forward_pass(RematContext& context, const RecomputeOptions& options);

/// Excludes chunks, patterns and segments, in that order.
void apply_exclusions(RematContext& context, const RecomputeOptions& options,
                      std::vector<plan::Segment>& segments);

}  // namespace graphopt
