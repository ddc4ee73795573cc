#pragma once

#include "plan/graph.hpp"

namespace graphopt::plan {

/// Expands `order`, using spare memory to hide its transfers: a tensor is held until its copy to the host
/// should have ended, and a fetch starts early enough to end when it is needed. Transfers queue on one link.
Schedule overlap_transfers(const Problem& problem, const Graph& graph, const Order& order,
                           std::int64_t budget, double seconds_per_byte);

}  // namespace graphopt::plan
