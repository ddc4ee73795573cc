#include "plan/search/search.hpp"

#include <algorithm>
#include <array>

#include "plan/search/bounds.hpp"
#include "plan/search/initial_plans.hpp"
#include "support/parallel.hpp"

namespace graphopt::plan {
namespace {

// About a second's worth. Small graphs need less, and in large ones each unit is slower, as it misses the
// cache.
double work_for(double runs) { return std::min(runs * (2e4 + 1e3 * runs), 2.5e7 / (1 + runs / 10'000)); }

}  // namespace

Search::Search(const Graph& graph) : graph_(graph), first_(hoist_frees(graph)) {}

Plan Search::start(std::int64_t budget) const { return cut_peaks(graph_, first_, budget); }

Plan Search::improve(const Goal& goal, const Plan& plan, std::uint64_t round, double share) const {
  if (graph_.runs == 0) return plan;
  const bool is_near_bound = plan.peak <= goal.budget && plan.seconds <= 1.01 * goal.least_seconds;
  const auto work = static_cast<std::uint64_t>(share * work_for(graph_.runs) / (is_near_bound ? 4 : 1));
  constexpr std::array kTemperatures{0.4, 0.03};  // a hot chain explores, and a cool one refines the start
  std::array<Plan, 2> plans;
  for_each_in_parallel(plans.size(), [&](std::size_t i) {
    plans.at(i) = anneal(graph_, goal, plan, {2 * round + i, work, kTemperatures.at(i)});
  });
  return std::move(plans.at(plans[1].is_better(plans[0], goal.budget) ? 1 : 0));
}

std::vector<Plan> Search::descend(const TransferModel& link,
                                  const std::function<void(std::int64_t)>& report_peak) const {
  constexpr double kShareOfWork = 0.15;
  std::vector<Plan> plans{{first_, peak_of(graph_, first_)}};
  const std::int64_t floor = least_peak(graph_);
  for (int misses = 0; misses < 2 && plans.back().peak > floor;) {
    if (graph_.runs > 100) report_peak(plans.back().peak);  // smaller searches end at once
    const Goal goal{std::max(floor, plans.back().peak - plans.back().peak / 5 - 1), link};
    const Plan seed = start(goal.budget);
    Plan plan = improve(goal, seed.is_better(plans.back(), goal.budget) ? seed : plans.back(),
                        plans.size() + static_cast<std::uint64_t>(misses), kShareOfWork);
    misses += plan.peak > goal.budget ? 1 : 0;
    if (plan.peak < plans.back().peak) plans.push_back(std::move(plan));
  }
  return plans;
}

}  // namespace graphopt::plan
