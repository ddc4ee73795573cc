#pragma once

// The stages of the search for the fastest plan within a budget; docs/planning.md describes the method.

#include <functional>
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

/// The program's order; or, if that lowers the peak, with each run that frees memory moved up as far as it
/// can go. That is what puts a parameter's update right after its gradient. A store always moves up.
Order hoist_frees(const Graph& graph);

/// A plan to improve on, which may be over the budget. It lowers one peak of `order` after another by a
/// minimum cut across it, at the lowest price for memory that is enough.
Plan cut_peaks(const Graph& graph, const Order& order, std::int64_t budget);

/// Another plan to improve on, for graphs with more peaks than cuts can lower. It offloads checkpoints, and
/// evicts whatever is needed last.
Plan evict_in_one_pass(const Graph& graph, const Order& order, const Goal& goal);

/// One of those two plans, or both with the lower peak last. Eviction is tried only with room on the host.
std::vector<Plan> initial_plans(const Graph& graph, const Order& order, const Goal& goal);

/// One round of simulated annealing, whose result is never worse than `start`. Each `round` draws other
/// random numbers, and `share` scales its work.
Plan anneal(const Graph& graph, const Goal& goal, const Plan& start, std::uint64_t round, double share);

/// Plans for ever smaller budgets, from `first` down to the lowest peak that it can find. `share` is as
/// above.
std::vector<Plan> descend(const Graph& graph, const Order& first, const TransferModel& transfers,
                          double share, const std::function<void(std::int64_t)>& report_peak);

/// Drops needless replays, and moves the runs back towards `wanted` as far as the budget allows.
Order tidy(const Graph& graph, const Order& order, const Order& wanted, std::int64_t budget);

/// Expands `order`, using spare memory to hide its transfers: a tensor is held until its copy to the host
/// should have ended, and a fetch starts early enough to end when it is needed. Each direction has a queue.
Schedule overlap_transfers(const Problem& problem, const Graph& graph, const Order& order,
                           std::int64_t budget, double seconds_per_byte);

/// A lower bound on the peak: what one run reads and makes, or the outputs.
std::int64_t least_peak(const Graph& graph);

/// A lower bound on the added time of any plan within `budget` that offloads nothing. It looks at the runs
/// around the peaks of `orders`.
double least_seconds(const Graph& graph, std::int64_t budget, const std::vector<const Order*>& orders);

}  // namespace graphopt::plan
