// The planners and the proof are written apart, so on seeded random programs each tests the other.

#include "plan/legalize.hpp"

#include "plan/min_cut.hpp"
#include "rewrite/apply.hpp"
#include "rewrite/build_problem.hpp"
#include "tests/unit/generator.hpp"

namespace graphopt::testing {

TEST_CASE("whatever is requested, the plan keeps results, and the peak that it predicts") {
  std::size_t replays = 0;
  for (unsigned seed = 0; seed < scaled(3000); ++seed) {
    Generator generator(seed);
    const std::string text = generator.program();
    const Program program = parse(text);
    plan::Problem problem = build_problem(program, {}, plan::Ordering::Fixed);
    const plan::Graph graph = plan::build_graph(problem, true);
    plan::Decisions requested(program.values.size());
    for (plan::Decision& decision : requested)
      decision = static_cast<plan::Decision>(std::array{0, 1, 1, 1, 2}.at(generator.below(5)));
    const plan::Order order = plan::legalize(problem, graph, requested);
    const unsigned distance = generator.below(3);
    const plan::Schedule schedule = plan::prefetch(problem, plan::expand(problem, graph, order), distance);
    replays += plan::count_steps(schedule, plan::Step::Kind::Replay);
    const Program result = apply_schedule(program, problem, schedule, {});
    const check::Proof proof = check::prove(program, result);
    INFO("seed " << seed << ": " << proof.divergence << "\n" << text);
    REQUIRE(proof.verdict == check::Verdict::Proved);
    if (distance == 0) REQUIRE(peak_of(result) <= plan::peak_of(graph, order));
  }
  CHECK(replays > scaled(3000));
}

TEST_CASE("the cut is the cheapest of all, and nearest the sink") {
  constexpr unsigned kVertices = 8;
  for (unsigned seed = 0; seed < 300; ++seed) {
    Generator generator(seed);
    plan::Network network(kVertices);
    std::vector<std::array<unsigned, 3>> edges(24);
    for (auto& [from, to, capacity] : edges) {
      from = generator.below(kVertices + 1);
      to = (from + 1 + generator.below(kVertices + 1)) % (kVertices + 2);
      capacity = generator.below(6);
      network.add_edge(from, to, capacity);
    }
    std::pair<unsigned, unsigned> best{1000, 0};  // a subset of a sink side is a smaller number
    for (unsigned inner = 0; inner < 1U << kVertices; ++inner) {
      const unsigned side = inner | 1U << network.sink();
      unsigned cost = 0;
      for (const auto& [from, to, capacity] : edges) cost += (~side >> from & side >> to & 1) * capacity;
      best = std::min(best, {cost, side});
    }
    const std::vector<bool> sink_side = network.sink_side();
    for (unsigned vertex = 0; vertex < kVertices; ++vertex)
      REQUIRE(sink_side[vertex] == ((best.second >> vertex & 1) != 0));
  }
}

}  // namespace graphopt::testing
