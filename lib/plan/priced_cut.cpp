#include "plan/cuts.hpp"
#include "plan/legalize.hpp"
#include "plan/min_cut.hpp"

namespace graphopt::plan {

CutProblem::CutProblem(const Graph& graph, const Order& order, std::size_t point) : CutProblem(graph) {
  may_replay = find_legal_replays(graph, order, point, std::vector<bool>(graph.buffers.size(), true));
  for (std::size_t at = 0; at <= point; ++at) has_run[graph.actions[order[at]].run] = true;
  for (std::size_t at = order.size(); --at > point;) {
    for (const BufferId buffer : graph.makes[order[at]]) is_needed[buffer] = false;
    for (const BufferId buffer : graph.reads[order[at]]) is_needed[buffer] = true;
  }
  for (BufferId id = 0; id < graph.buffers.size(); ++id) is_free[id] = graph.buffers[id].is_output;
}

// A buffer on the sink's side is needed, and a run there is replayed.
Cut cheapest_cut(const Graph& graph, const CutProblem& problem, double seconds_per_byte) {
  std::vector<Network::Vertex> of_buffer(graph.buffers.size(), kNone);
  std::vector<Network::Vertex> of_run(graph.runs, kNone);
  std::vector<ActionId> replays;
  Network::Vertex vertices = 0;
  for (BufferId id = 0; id < graph.buffers.size(); ++id) {
    const Buffer& buffer = graph.buffers[id];
    if (!problem.has_run[buffer.run] || problem.is_free[id] || buffer.bytes == 0) continue;
    of_buffer[id] = vertices++;
    if (buffer.replay == kNone || !problem.may_replay[buffer.run] || of_run[buffer.run] != kNone) continue;
    of_run[buffer.run] = vertices++;
    replays.push_back(buffer.replay);
  }

  Network network(vertices);
  const auto maker_of = [&](const Buffer& buffer) {
    return buffer.replay == kNone || of_run[buffer.run] == kNone ? network.source() : of_run[buffer.run];
  };
  for (const ActionId replay : replays) {
    const Network::Vertex vertex = of_run[graph.actions[replay].run];
    network.add_edge(network.source(), vertex, graph.actions[replay].seconds);
    for (const BufferId operand : graph.reads[replay]) {
      if (of_buffer[operand] != kNone) network.add_edge(of_buffer[operand], vertex, Network::kInfinite);
    }
  }
  for (BufferId id = 0; id < graph.buffers.size(); ++id) {
    if (of_buffer[id] == kNone) continue;
    network.add_edge(maker_of(graph.buffers[id]), of_buffer[id],
                     seconds_per_byte * static_cast<double>(graph.buffers[id].bytes));
    if (problem.is_needed[id]) network.add_edge(of_buffer[id], network.sink(), Network::kInfinite);
  }

  const std::vector<bool> sink_side = network.sink_side();
  Cut cut{std::vector<bool>(graph.runs)};
  for (const ActionId replay : replays) {
    const Action& action = graph.actions[replay];
    cut.is_replayed[action.run] = sink_side[of_run[action.run]];
    if (cut.is_replayed[action.run]) cut.seconds += action.seconds;
  }
  for (BufferId id = 0; id < graph.buffers.size(); ++id) {
    if (of_buffer[id] != kNone && sink_side[of_buffer[id]] && !sink_side[maker_of(graph.buffers[id])])
      cut.kept_bytes += graph.buffers[id].bytes;
  }
  return cut;
}

Cut keep_everything(const Graph& graph, const CutProblem& problem) {
  Cut cut{std::vector<bool>(graph.runs)};
  for (BufferId id = 0; id < graph.buffers.size(); ++id) {
    if (problem.is_needed[id] && !problem.is_free[id] && problem.has_run[graph.buffers[id].run])
      cut.kept_bytes += graph.buffers[id].bytes;
  }
  return cut;
}

double break_even_price(const Graph& graph, const CutProblem& problem) {
  double seconds = 0;
  double bytes = 0;
  for (ActionId run = 0; run < graph.runs; ++run)
    seconds += problem.has_run[run] ? graph.actions[run].seconds : 0;
  for (BufferId id = 0; id < graph.buffers.size(); ++id) {
    if (problem.is_needed[id] && problem.has_run[graph.buffers[id].run])
      bytes += static_cast<double>(graph.buffers[id].bytes);
  }
  return seconds > 0 && bytes > 0 ? seconds / bytes : 1;
}

}  // namespace graphopt::plan
