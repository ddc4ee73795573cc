#include "plan/legalize.hpp"

#include <algorithm>

#include "support/assert.hpp"

namespace graphopt::plan {

std::vector<bool> find_legal_replays(const Graph& graph, const Order& order, std::size_t point,
                                     const std::vector<bool>& is_dropped) {
  std::vector<std::size_t> position(graph.runs);
  std::vector<std::size_t> horizon(
      graph.buffers.size());  // the last step that needs the copy made by `point`
  std::vector<bool> is_remade(graph.buffers.size());
  for (std::size_t at = 0; at < order.size(); ++at) {
    if (order[at] < graph.runs) position[order[at]] = at;
    if (at <= point) continue;
    for (const BufferId buffer : graph.reads[order[at]])
      horizon[buffer] = is_remade[buffer] ? horizon[buffer] : at;
    for (const BufferId buffer : graph.makes[order[at]]) is_remade[buffer] = true;
  }

  // Readers come before the replays of their operands, and pass their horizon on to them.
  std::vector<bool> is_legal(graph.runs);
  for (auto replay = static_cast<ActionId>(graph.actions.size()); replay-- > graph.runs;) {
    const Action& action = graph.actions[replay];
    if (action.is_fetch() || position[action.run] > point) continue;
    std::size_t last = 0;
    for (const BufferId result : graph.makes[replay])
      last = std::max(last, is_dropped[result] ? horizon[result] : 0);
    is_legal[action.run] =
        std::ranges::all_of(graph.before[replay],
                            [&](ActionId writer) { return position[writer] >= last; }) &&
        std::ranges::all_of(graph.after[replay], [&](ActionId writer) { return position[writer] <= point; });
    if (!is_legal[action.run]) continue;
    for (const BufferId operand : graph.reads[replay]) horizon[operand] = std::max(horizon[operand], last);
  }
  return is_legal;
}

Order insert_remakes(const Graph& graph, const Order& order, std::size_t point,
                     std::vector<ActionId> remakes) {
  Order result(order.begin(), order.begin() + static_cast<std::ptrdiff_t>(point) + 1);
  result.reserve(2 * order.size());
  const auto mark_made = [&](ActionId action) {
    for (const BufferId buffer : graph.makes[action]) remakes[buffer] = kNone;
  };
  Order group;  // a step, and the remakes that it needs
  for (std::size_t at = point + 1; at < order.size(); ++at) {
    group = {order[at]};
    for (std::size_t next = 0; next < group.size(); ++next) {
      for (const BufferId operand : graph.reads[group[next]]) {
        if (remakes[operand] == kNone) continue;
        group.push_back(remakes[operand]);
        mark_made(group.back());
      }
    }
    mark_made(order[at]);
    // Fetches read nothing, and replays are numbered so that producers come first.
    std::ranges::sort(group.begin() + 1, group.end(), {},
                      [&](ActionId action) { return std::pair(!graph.actions[action].is_fetch(), action); });
    result.insert(result.end(), group.begin() + 1, group.end());
    result.push_back(order[at]);
  }
  return result;
}

Order legalize(const Problem& problem, const Graph& graph, const Decisions& requested) {
  GRAPHOPT_ASSERT(problem.ordering == Ordering::Fixed);
  Order order = graph.program_order();
  if (problem.backward_begin == 0) return order;
  const auto decision = [&](BufferId id) {
    const Buffer& buffer = graph.buffers[id];
    return buffer.tensor == kNone || buffer.run >= problem.backward_begin ? Decision::Keep
                                                                          : requested[buffer.tensor];
  };
  std::vector<bool> is_recomputed(graph.buffers.size());
  for (BufferId id = 0; id < graph.buffers.size(); ++id)
    is_recomputed[id] = decision(id) == Decision::Recompute;
  const std::vector<bool> is_legal =
      find_legal_replays(graph, order, problem.backward_begin - 1, is_recomputed);

  std::vector<ActionId> remakes(graph.buffers.size(), kNone);
  for (BufferId id = 0; id < graph.buffers.size(); ++id) {
    if (is_recomputed[id] && is_legal[graph.buffers[id].run]) remakes[id] = graph.buffers[id].replay;
    if (decision(id) == Decision::Offload) remakes[id] = graph.buffers[id].fetch;
  }
  return insert_remakes(graph, order, problem.backward_begin - 1, std::move(remakes));
}

Candidate::Candidate(const Problem& problem, const Graph& graph, Decisions requested)
    : decisions(std::move(requested)) {
  const Order order = legalize(problem, graph, decisions);
  peak = peak_of(graph, order);
  seconds = seconds_of_runs(graph) + seconds_of_replays(graph, order);
}

}  // namespace graphopt::plan
