// `fit` against an exact search, on graphs small enough for one.

#include <queue>

#include "tests/unit/generator.hpp"

namespace graphopt::testing {
namespace {

struct SmallGraph {
  struct Node {
    unsigned operands = 0;  ///< A bit for each.
    std::int64_t bytes = 0;
    int seconds = 0;
  };
  std::vector<Node> nodes;

  [[nodiscard]] unsigned outputs() const {
    unsigned unread = (1U << nodes.size()) - 1;
    for (const Node& node : nodes) unread &= ~node.operands;
    return unread;
  }

  [[nodiscard]] std::string text() const {
    std::string text = "in x;";
    std::string last_line = "out";
    for (unsigned i = 0; i < nodes.size(); ++i) {
      text += fmt::format("v{0}:{1} = op{0} x", i, nodes[i].bytes);
      for (unsigned j = 0; j < i; ++j)
        text += (nodes[i].operands >> j & 1) != 0 ? fmt::format(" v{}", j) : "";
      text += fmt::format(" @seconds={};", nodes[i].seconds);
      last_line += (outputs() >> i & 1) != 0 ? fmt::format(" v{}", i) : "";
    }
    return text + last_line;
  }
};

// Odd seeds give a forward pass with skips and its mirror image; even ones, any shape.
SmallGraph make_graph(unsigned seed) {
  Generator random(seed);
  const unsigned size = 10 + 2 * random.below(3);
  SmallGraph graph;
  for (unsigned i = 0; i < size; ++i) {
    unsigned operands = 0;
    if (i > 0) operands = 1U << (seed % 2 == 1 ? i - 1 : i - 1 - random.below(std::min(i, 3U)));
    if (seed % 2 == 1 && i >= size / 2) operands |= 1U << (size - 1 - i);
    if (i > 0 && random.below(4) < (seed % 2 == 1 ? 1U : 3U)) operands |= 1U << random.below(i);
    graph.nodes.push_back({operands, 1 + random.below(20), static_cast<int>(1 + random.below(20))});
  }
  return graph;
}

/// Dijkstra over the sets of values in memory: the least added time, or -1 if no schedule fits.
int exact_added_seconds(const SmallGraph& graph, std::int64_t budget) {
  using State = std::pair<int, unsigned>;
  std::priority_queue<State, std::vector<State>, std::greater<>> open;
  std::vector<bool> is_settled(std::size_t{1} << graph.nodes.size());
  int once = 0;
  for (const SmallGraph::Node& node : graph.nodes) once += node.seconds;
  for (open.emplace(0, 0); !open.empty();) {
    const auto [seconds, held] = open.top();
    open.pop();
    if (held == graph.outputs()) return seconds - once;
    if (is_settled[held]) continue;
    is_settled[held] = true;
    std::int64_t bytes = 0;
    for (unsigned i = 0; i < graph.nodes.size(); ++i) bytes += (held >> i & 1) * graph.nodes[i].bytes;
    for (unsigned i = 0; i < graph.nodes.size(); ++i) {
      const SmallGraph::Node& node = graph.nodes[i];
      const unsigned next = held ^ 1U << i;
      if (is_settled[next]) continue;
      if (next < held) open.emplace(seconds, next);
      if (next > held && (node.operands & ~held) == 0 && bytes + node.bytes <= budget)
        open.emplace(seconds + node.seconds, next);
    }
  }
  return -1;
}

}  // namespace

TEST_CASE("fit is nearly always optimal, and its bound never exceeds the optimum") {
  int cases = 0;
  int optimal = 0;
  int need_replays = 0;
  int have_bounds = 0;
  for (unsigned seed = 0; cases < 500; ++seed) {
    const SmallGraph graph = make_graph(seed);
    const Program program = parse(graph.text());
    const std::int64_t peak = peak_of(program);
    std::int64_t lowest = peak;
    for (std::int64_t step = 128; step > 0; step /= 2)
      lowest -= exact_added_seconds(graph, lowest - step) >= 0 ? step : 0;
    if (lowest == peak) continue;
    const std::int64_t budget = lowest + Generator(seed).below(static_cast<std::size_t>(peak - lowest));
    const int optimum = exact_added_seconds(graph, budget);
    INFO("seed " << seed << ", budget " << budget << ": " << graph.text());
    ++cases;
    need_replays += optimum > 0 ? 1 : 0;
    try {
      const PassLog log = log_of(program, fmt::format("fit{{budget={}}}", budget));
      REQUIRE(log.figures.at("least_added_seconds") <= optimum);
      REQUIRE(log.figures.at("added_seconds") >= optimum);
      optimal += log.figures.at("added_seconds") == optimum ? 1 : 0;
      have_bounds += log.figures.at("least_added_seconds") > 0 ? 1 : 0;
    } catch (const Error& error) {
      REQUIRE(error.cause() == Error::Cause::BudgetNotMet);
    }
  }
  fmt::print("fit is optimal on {} of {} graphs, of which {} need replays and {} get a bound above 0\n",
             optimal, cases, need_replays, have_bounds);
  CHECK(optimal * 100 >= cases * 95);
  CHECK(need_replays > cases / 2);
  CHECK(have_bounds > cases / 4);
}

}  // namespace graphopt::testing
