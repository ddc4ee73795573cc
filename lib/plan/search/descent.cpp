#include "plan/search/search.hpp"

namespace graphopt::plan {

std::vector<Plan> descend(const Graph& graph, const Order& first, const TransferModel& transfers,
                          double share, const std::function<void(std::int64_t)>& report_peak) {
  constexpr double kShareOfWork = 0.15;
  std::vector<Plan> plans{{first, peak_of(graph, first)}};
  const std::int64_t floor = least_peak(graph);
  for (std::uint64_t misses = 0; misses < 2 && plans.back().peak > floor;) {
    if (graph.runs > 100) report_peak(plans.back().peak);  // smaller searches end at once
    const Goal goal{std::max(floor, plans.back().peak - plans.back().peak / 5 - 1), transfers};
    const Plan cut = initial_plans(graph, first, goal).back();
    Plan plan = anneal(graph, goal, cut.is_better(plans.back(), goal.budget) ? cut : plans.back(),
                       plans.size() + misses, share * kShareOfWork);
    misses += plan.peak > goal.budget ? 1 : 0;
    if (plan.peak < plans.back().peak) plans.push_back(std::move(plan));
  }
  return plans;
}

}  // namespace graphopt::plan
