#pragma once

// What no plan can beat, whatever its order and however often it replays, so long as it offloads nothing.

#include "plan/graph.hpp"

namespace graphopt::plan {

/// The peak is at least what one run reads and makes, and at least the outputs.
std::int64_t least_peak(const Graph& graph);

/// The least added time within `budget`. It looks at the runs around the peaks of `orders`.
double least_seconds(const Graph& graph, std::int64_t budget, const std::vector<const Order*>& orders);

}  // namespace graphopt::plan
