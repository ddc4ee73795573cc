#include <algorithm>

#include "plan/cuts.hpp"
#include "plan/search/search.hpp"
#include "support/parallel.hpp"

namespace graphopt::plan {
namespace {

std::int64_t working_bytes(const Graph& graph, ActionId run) {
  std::int64_t bytes = graph.actions[run].allocates;
  for (const BufferId operand : graph.reads[run]) bytes += graph.buffers[operand].bytes;
  return bytes;
}

template <typename Visit>
void for_each_predecessor(const Graph& graph, ActionId run, const Visit& visit) {
  for (const BufferId operand : graph.reads[run]) visit(graph.buffers[operand].run);
  for (const ActionId other : graph.after[run]) {
    if (other < graph.runs) visit(other);
  }
}

// In any plan, when `pivot` runs its ancestors have run and its descendants have not.
CutProblem cut_problem_at(const Graph& graph, ActionId pivot) {
  CutProblem problem(graph);
  problem.has_run[pivot] = true;
  for (ActionId run = pivot + 1; run-- > 0;) {
    if (problem.has_run[run])
      for_each_predecessor(graph, run, [&](ActionId other) { problem.has_run[other] = true; });
  }
  problem.may_replay = problem.has_run;
  std::vector<bool> is_later(graph.runs);
  is_later[pivot] = true;
  for (ActionId run = pivot + 1; run < graph.runs; ++run) {
    for_each_predecessor(graph, run,
                         [&](ActionId other) { is_later[run] = is_later[run] || is_later[other]; });
    if (!is_later[run]) continue;
    for (const BufferId operand : graph.reads[run]) problem.is_needed[operand] = true;
  }
  for (BufferId id = 0; id < graph.buffers.size(); ++id) {
    if (graph.buffers[id].is_output) problem.is_needed[id] = true;
  }
  for (const FlatLists* list : {&graph.reads, &graph.makes}) {
    for (const BufferId buffer : (*list)[pivot]) problem.is_free[buffer] = true;
  }
  return problem;
}

// Lagrangian relaxation: at any price, the cheapest cut's cost less the price of the room is a lower bound.
// That is concave in the price, and each cut is a tangent, so the best price is where two tangents meet.
double least_seconds_at(const Graph& graph, std::int64_t budget, ActionId pivot) {
  const CutProblem problem = cut_problem_at(graph, pivot);
  const std::int64_t room = budget - working_bytes(graph, pivot);
  const auto value = [&](const Cut& cut, double price) {
    return cut.seconds + price * static_cast<double>(cut.kept_bytes - room);
  };
  Cut roomy = keep_everything(graph, problem);
  if (roomy.kept_bytes <= room) return 0;
  Cut tight = cheapest_cut(graph, problem, 1e4 * break_even_price(graph, problem));
  if (tight.kept_bytes > room) return tight.seconds;
  double best = 0;
  for (int round = 0; round < 10; ++round) {
    const double price = price_between(roomy, tight);
    Cut cut = cheapest_cut(graph, problem, price);
    best = std::max(best, value(cut, price));
    if (best >= 0.999 * value(roomy, price)) break;
    (cut.kept_bytes > room ? roomy : tight) = std::move(cut);
  }
  return best;
}

}  // namespace

std::int64_t least_peak(const Graph& graph) {
  std::int64_t least = 0;
  for (const Buffer& buffer : graph.buffers) least += buffer.is_output ? buffer.bytes : 0;
  for (ActionId run = 0; run < graph.runs; ++run) least = std::max(least, working_bytes(graph, run));
  return least;
}

double least_seconds(const Graph& graph, std::int64_t budget, const std::vector<const Order*>& orders) {
  const std::size_t per_order = std::clamp<std::size_t>(4000 / (graph.runs + 1), 1, 16);
  std::vector<ActionId> pivots;
  for (const Order* order : orders) {
    const std::vector<std::int64_t> memory = memory_of(graph, *order);
    std::vector<std::pair<std::int64_t, ActionId>> fullest;
    for (std::size_t at = 0; at < order->size(); ++at) {
      if ((*order)[at] < graph.runs) fullest.emplace_back(-memory[at], (*order)[at]);
    }
    std::ranges::sort(fullest);
    for (std::size_t i = 0; i < std::min(per_order, fullest.size()); ++i) {
      if (std::ranges::count(pivots, fullest[i].second) == 0) pivots.push_back(fullest[i].second);
    }
  }
  std::vector<double> bounds(pivots.size() + 1);
  for_each_in_parallel(pivots.size(),
                       [&](std::size_t i) { bounds[i] = least_seconds_at(graph, budget, pivots[i]); });
  return std::ranges::max(bounds) * (1 - 1e-9);  // the flow's capacities are rounded
}

}  // namespace graphopt::plan
