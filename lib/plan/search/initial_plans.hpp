#pragma once

// Plans for the search to start from.

#include "plan/search/annealing.hpp"

namespace graphopt::plan {

/// The program's order; or, if that lowers the peak, with each run that frees memory moved up as far as it
/// can go. That is what puts a parameter's update right after its gradient.
Order hoist_frees(const Graph& graph);

/// Lowers one peak after another by a minimum cut across it, at the lowest price for memory that is enough.
Plan cut_peaks(const Graph& graph, const Order& order, std::int64_t budget);

}  // namespace graphopt::plan
