#include "plan/min_cut.hpp"

#include <cmath>
#include <numeric>

#include <boost/graph/boykov_kolmogorov_max_flow.hpp>
#include <boost/graph/compressed_sparse_row_graph.hpp>

namespace graphopt::plan {
namespace {

using FlowGraph = boost::compressed_sparse_row_graph<boost::directedS, boost::no_property, boost::no_property,
                                                     boost::no_property, std::uint32_t, std::uint32_t>;
using Arc = FlowGraph::edge_descriptor;

// Whole-number capacities make the flow exact, and so the cut the same on every machine. The finite ones
// are scaled to add up to less than the infinite one.
constexpr std::int64_t kInfiniteCapacity = std::int64_t{1} << 61;
constexpr int kFiniteBits = 59;

}  // namespace

void Network::add_edge(Vertex from, Vertex to, double capacity) {
  if (capacity > 0) edges_.push_back({from, to, capacity});
}

std::vector<bool> Network::sink_side() const {
  const Vertex vertex_count = sink() + 1;
  double finite_total = 0;
  std::vector<std::uint32_t> next_arc(vertex_count + 1);
  for (const Edge& edge : edges_) {
    if (edge.capacity != kInfinite) finite_total += edge.capacity;
    ++next_arc[edge.from + 1];
    ++next_arc[edge.to + 1];
  }
  std::partial_sum(next_arc.begin(), next_arc.end(), next_arc.begin());
  int exponent = 0;
  std::frexp(finite_total, &exponent);

  // Each edge and its reverse, grouped by the vertex that they leave.
  std::vector<std::pair<Vertex, Vertex>> ends(2 * edges_.size());
  std::vector<std::int64_t> capacity(ends.size());
  std::vector<Arc> reverse(ends.size());
  for (const Edge& edge : edges_) {
    const std::uint32_t forth = next_arc[edge.from]++;
    const std::uint32_t back = next_arc[edge.to]++;
    ends[forth] = {edge.from, edge.to};
    ends[back] = {edge.to, edge.from};
    reverse[forth] = Arc(edge.to, back);
    reverse[back] = Arc(edge.from, forth);
    capacity[forth] = edge.capacity == kInfinite
                          ? kInfiniteCapacity
                          : std::llround(std::ldexp(edge.capacity, kFiniteBits - exponent));
  }
  const FlowGraph graph(boost::edges_are_sorted, ends.begin(), ends.end(), vertex_count);

  std::vector<std::int64_t> residual(ends.size());
  const auto by_arc = [&](auto& items) {
    return boost::make_iterator_property_map(items.begin(), get(boost::edge_index, graph));
  };
  boost::boykov_kolmogorov_max_flow(graph, by_arc(capacity), by_arc(residual), by_arc(reverse),
                                    get(boost::vertex_index, graph), source(), sink());

  // The sink's side is whatever can still send flow to the sink.
  std::vector<bool> reaches_sink(vertex_count);
  reaches_sink[sink()] = true;
  for (std::vector<Vertex> open{sink()}; !open.empty();) {
    const auto [begin, end] = out_edges(open.back(), graph);
    open.pop_back();
    for (auto arc = begin; arc != end; ++arc) {
      const Vertex neighbour = target(*arc, graph);
      if (reaches_sink[neighbour] || residual[reverse[arc->idx].idx] == 0) continue;
      reaches_sink[neighbour] = true;
      open.push_back(neighbour);
    }
  }
  return reaches_sink;
}

}  // namespace graphopt::plan
