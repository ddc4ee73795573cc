#include "plan/graph.hpp"

#include <algorithm>
#include <numeric>

namespace graphopt::plan {

Order Graph::program_order() const {
  Order order(runs);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

std::vector<std::int64_t> memory_of(const Graph& graph, const Order& order) {
  std::vector<std::uint8_t> is_live(graph.buffers.size());
  std::int64_t live = 0;
  const auto set_live = [&](BufferId buffer, bool now) {
    live += ((now ? 1 : 0) - is_live[buffer]) * graph.buffers[buffer].bytes;
    is_live[buffer] = now ? 1 : 0;
  };
  for (BufferId buffer = 0; buffer < graph.buffers.size(); ++buffer)
    set_live(buffer, graph.buffers[buffer].is_output);
  std::vector<std::int64_t> memory(order.size());
  for (std::size_t at = order.size(); at-- > 0;) {
    for (const BufferId buffer : graph.makes[order[at]]) set_live(buffer, false);
    for (const BufferId buffer : graph.reads[order[at]]) set_live(buffer, true);
    memory[at] = live + graph.actions[order[at]].allocates;
  }
  return memory;
}

std::int64_t peak_of(const Graph& graph, const Order& order) {
  return order.empty() ? 0 : std::ranges::max(memory_of(graph, order));
}

double seconds_of_runs(const Graph& graph) {
  return std::accumulate(graph.actions.begin(), graph.actions.begin() + graph.runs, 0.0,
                         [](double sum, const Action& run) { return sum + run.seconds; });
}

double seconds_of_replays(const Graph& graph, const Order& order) {
  double seconds = 0;
  for (const ActionId id : order) {
    if (graph.actions[id].step.kind == Step::Kind::Replay) seconds += graph.actions[id].seconds;
  }
  return seconds;
}

}  // namespace graphopt::plan
