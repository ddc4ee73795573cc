// The planners and the proof are written apart, so on seeded random programs each tests the other.

#include "plan/min_cut.hpp"
#include "plan/transfers.hpp"
#include "rewrite/apply.hpp"
#include "rewrite/pose.hpp"
#include "tests/unit/generator.hpp"

namespace graphopt::testing {

TEST_CASE("whatever is wished for, the schedule keeps results") {
  std::size_t replays = 0;
  for (unsigned seed = 0; seed < scaled(3000); ++seed) {
    Generator generator(seed);
    const std::string text = generator.program();
    const Program program = parse(text);
    const plan::Problem problem = pose_problem(program, infer_phases(program), {});
    plan::Decisions wishes(program.values.size());
    for (plan::Decision& wish : wishes)
      wish = static_cast<plan::Decision>(std::array{0, 1, 1, 1, 2}.at(generator.below(5)));
    const plan::Schedule schedule =
        plan::prefetch(problem, plan::make_schedule(problem, wishes), generator.below(3));
    replays += plan::count_steps(schedule, plan::Step::Kind::Replay);
    const check::Proof proof = check::prove(program, apply_schedule(program, problem, schedule, {}));
    INFO("seed " << seed << ": " << proof.divergence << "\n" << text);
    REQUIRE(proof.verdict == check::Verdict::Proved);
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
