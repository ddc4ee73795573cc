#pragma once

#include <limits>

#include "plan/graph.hpp"

namespace graphopt::plan {

/// What fetches are taken to cost while the search runs; their real stalls are simulated afterwards.
struct TransferModel {
  double seconds_per_byte = 0;
  double hidden_seconds = 0;  ///< Of transfers, in both directions together, that run beside other work.
  std::int64_t host_bytes = 0;
  bool only_long_waits = false;  ///< Offloads only what waits longest, and so is the least likely to stall.

  [[nodiscard]] double seconds_for(std::int64_t bytes) const {
    const double busy = seconds_per_byte * static_cast<double>(bytes);
    return busy / 64 + std::max(0.0, busy - hidden_seconds);
  }
};

struct Goal {
  std::int64_t budget = 0;
  TransferModel transfers;
  double least_seconds = 0;  ///< A plan that adds no more than this cannot be bettered.
};

struct Plan {
  Order order;
  std::int64_t peak = std::numeric_limits<std::int64_t>::max();
  double seconds = 0;           ///< Added.
  double seconds_per_byte = 0;  ///< What one more byte of budget would have been worth, roughly.

  /// Within the budget the faster plan is better, and beyond it the smaller.
  [[nodiscard]] bool is_better(const Plan& other, std::int64_t budget) const {
    return std::pair(std::max(peak, budget), seconds) <
           std::pair(std::max(other.peak, budget), other.seconds);
  }
};

struct AnnealingOptions {
  std::uint64_t seed = 0;
  std::uint64_t work = 0;  ///< In edits of events and spans, which take some tens of nanoseconds each.
  double temperature = 1;  ///< The first temperature, in typical buffers.
};

/// Simulated annealing. The result is never worse than `start`.
Plan anneal(const Graph& graph, const Goal& goal, const Plan& start, const AnnealingOptions& options);

/// Drops needless replays, and moves steps back towards the program's order as far as the budget allows.
Order tidy(const Graph& graph, const Order& order, std::int64_t budget);

}  // namespace graphopt::plan
