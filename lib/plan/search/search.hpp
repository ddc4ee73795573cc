#pragma once

// The search for the fastest plan within a budget; docs/fit.md describes the method.

#include <functional>

#include "plan/search/annealing.hpp"

namespace graphopt::plan {

class Search {
 public:
  explicit Search(const Graph& graph);

  /// The runs alone, with those that free memory hoisted.
  [[nodiscard]] const Order& first_order() const { return first_; }

  /// A plan to improve on. It may be over the budget.
  [[nodiscard]] Plan start(std::int64_t budget) const;

  /// One round of annealing from `plan`. Each `round` draws other random numbers, and `share` scales its
  /// work.
  [[nodiscard]] Plan improve(const Goal& goal, const Plan& plan, std::uint64_t round, double share = 1) const;

  /// Plans for ever smaller budgets, down to the lowest peak that it can find.
  [[nodiscard]] std::vector<Plan> descend(const TransferModel& link,
                                          const std::function<void(std::int64_t)>& report_peak) const;

 private:
  const Graph& graph_;
  Order first_;
};

}  // namespace graphopt::plan
