// The search's own bookkeeping, against the proof and against counting from scratch.

#include "plan/search/search.hpp"

#include "plan/search/moves.hpp"
#include "rewrite/apply.hpp"
#include "rewrite/build_problem.hpp"
#include "tests/unit/generator.hpp"

namespace graphopt::testing {
namespace {

bool move_at_random(const plan::Graph& graph, plan::Timeline& timeline, plan::Moves& moves,
                    plan::Random& random) {
  const auto [point, action] = random.one_of(timeline.steps());
  const plan::BufferId buffer = random.below(graph.buffers.size());
  switch (random.below(8)) {
    case 0:
    case 1:
    case 2:
      return graph.buffers[buffer].replay != kNone && moves.is_live_through(buffer, point) &&
             moves.evict(buffer, point, 1, 1);
    case 3:
      return graph.buffers[buffer].fetch != kNone && moves.is_live_through(buffer, point) &&
             moves.offload(buffer, point);
    case 4:
      if (action >= graph.runs) moves.remove(point);
      return true;
    default: {
      const plan::ProgramPoint target = 1 + random.below(timeline.end() - 1);
      return target != point && moves.shift(point, target, 3);
    }
  }
}

}  // namespace

TEST_CASE("any sequence of moves keeps results, and the peak that it predicts") {
  std::size_t added = 0;
  for (unsigned seed = 0; seed < scaled(3000); ++seed) {
    const std::string text = Generator(seed).program();
    INFO("seed " << seed << "\n" << text);
    const Program program = parse(text);
    plan::Problem problem = build_problem(program, {}, plan::Ordering::Free);
    const plan::Graph graph = plan::build_graph(problem, seed % 2 == 0);
    const plan::Order first = plan::hoist_frees(graph);
    plan::Timeline timeline(graph, plan::cut_peaks(graph, first, plan::peak_of(graph, first) * 3 / 4).order,
                            100);
    plan::Random random(seed);
    plan::Moves moves(graph, timeline, random);
    for (int i = 0; i < 200; ++i) {
      const bool is_made = move_at_random(graph, timeline, moves, random);
      if (is_made) timeline.measure();
      is_made&& random.percent(80) ? timeline.commit() : timeline.rollback();
    }
    plan::Order order = plan::Timeline::order_of(timeline.steps());
    REQUIRE(timeline.peak() == plan::peak_of(graph, order));
    if (seed % 3 == 0) order = plan::tidy(graph, order, graph.program_order(), timeline.peak());
    added += order.size() - graph.runs;

    const Program result = apply_schedule(
        program, problem, plan::overlap_transfers(problem, graph, order, timeline.peak(), 1e-11), {});
    const check::Proof proof = check::prove(program, result);
    INFO(proof.divergence);
    REQUIRE(proof.verdict == check::Verdict::Proved);
    REQUIRE(peak_of(result) <= timeline.peak() + graph.reserved);
  }
  CHECK(added > scaled(3000));
}

TEST_CASE("eviction in one pass keeps results, and its offloading fits the host") {
  std::size_t lowered = 0;
  for (unsigned seed = 0; seed < scaled(1000); ++seed) {
    const std::string text = Generator(seed).program();
    INFO("seed " << seed << "\n" << text);
    const Program program = parse(text);
    plan::Problem problem = build_problem(program, {}, plan::Ordering::Free);
    const plan::Graph graph = plan::build_graph(problem, true);
    const plan::Order first = plan::hoist_frees(graph);
    const std::int64_t peak = plan::peak_of(graph, first);
    const plan::Goal goal{peak * (1 + seed % 3) / 4, {1e-11, 0, peak / 2}};
    const plan::Plan evicted = plan::evict_in_one_pass(graph, first, goal);
    lowered += evicted.peak < peak ? 1 : 0;
    REQUIRE(plan::Timeline(graph, evicted.order, 1).host_bytes() <= goal.transfers.host_bytes);
    const Program result = apply_schedule(program, problem, plan::expand(problem, graph, evicted.order), {});
    const check::Proof proof = check::prove(program, result);
    INFO(proof.divergence);
    REQUIRE(proof.verdict == check::Verdict::Proved);
  }
  CHECK(lowered > scaled(1000) / 20);
}

}  // namespace graphopt::testing
