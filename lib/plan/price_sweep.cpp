#include <algorithm>
#include <array>
#include <tuple>

#include "plan/cuts.hpp"
#include "plan/segments.hpp"
#include "support/parallel.hpp"

namespace graphopt::plan {
namespace {

/// The decisions of `head` for what the nodes before `split` make, and those of `tail` for the rest.
Decisions splice(const Problem& problem, const Decisions& head, OpId split, Decisions tail) {
  for (OpId id = 0; id < split; ++id) {
    for (const ValueId result : problem.nodes[id].results) tail[result] = head[result];
  }
  return tail;
}

// Parametric minimum cut, by Eisner and Severance's method: a cut between two known ones on the trade-off of
// time against bytes, if there is one, is the cheapest at the price where those two cost the same. The widest
// gap is tried first.
std::vector<Cut> trace_trade_off(const Graph& graph, const CutProblem& problem) {
  constexpr int kMostCuts = 10;
  std::vector<Cut> cuts{keep_everything(graph, problem),
                        cheapest_cut(graph, problem, 16 * break_even_price(graph, problem))};
  const auto width = [&](std::size_t i) {
    return (cuts[i + 1].seconds - cuts[i].seconds) *
           static_cast<double>(cuts[i].kept_bytes - cuts[i + 1].kept_bytes);
  };
  std::vector<double> gaps{width(0)};
  for (int tries = 1; tries < kMostCuts && std::ranges::max(gaps) > 0; ++tries) {
    const auto at = std::ranges::max_element(gaps) - gaps.begin();
    const auto i = static_cast<std::size_t>(at);
    Cut cut = cheapest_cut(graph, problem, price_between(cuts[i], cuts[i + 1]));
    gaps[i] = 0;
    if (cut.kept_bytes >= cuts[i].kept_bytes || cut.kept_bytes <= cuts[i + 1].kept_bytes) continue;
    cuts.insert(cuts.begin() + at + 1, std::move(cut));
    gaps[i] = width(i + 1);
    gaps.insert(gaps.begin() + at, width(i));
  }
  cuts.erase(cuts.begin());
  return cuts;
}

void add_cuts(const Problem& problem, const Graph& graph, CutProblem cut_problem,
              const std::vector<bool>& is_checkpoint, std::vector<Candidate>& candidates) {
  for (BufferId id = 0; id < graph.buffers.size(); ++id) {
    const ValueId tensor = graph.buffers[id].tensor;
    if (tensor == kNone || is_checkpoint[tensor] || problem.is_small_constant(tensor))
      cut_problem.is_free[id] = true;
  }
  for (const Cut& cut : trace_trade_off(graph, cut_problem)) {
    Decisions decisions(problem.tensors.size(), Decision::Keep);
    for (BufferId id = 0; id < graph.buffers.size(); ++id) {
      const Buffer& buffer = graph.buffers[id];
      if (cut.is_replayed[buffer.run] && !cut_problem.is_free[id])
        decisions[buffer.tensor] = Decision::Recompute;
    }
    candidates.emplace_back(problem, graph, std::move(decisions));
  }
}

}  // namespace

// A cut counts only what is kept, not what its replays hold at once: at a high price it would keep the
// input alone and replay everything in one go. Checkpoints, which it keeps for free, bound the replays.
std::vector<Candidate> sweep_prices(const Problem& problem, const Graph& graph) {
  std::array<std::vector<Candidate>, 2> sweeps;
  sweeps[0].emplace_back(problem, graph, Decisions(problem.tensors.size(), Decision::Keep));
  if (problem.backward_begin == 0) return sweeps[0];
  const CutProblem cut_problem(graph, graph.program_order(), problem.backward_begin - 1);
  for_each_in_parallel(sweeps.size(), [&](std::size_t with_checkpoints) {
    add_cuts(problem, graph, cut_problem,
             find_checkpoints(problem, with_checkpoints != 0 ? find_segments(problem, graph) : Segments()),
             sweeps.at(with_checkpoints));
  });
  std::ranges::move(sweeps[1], std::back_inserter(sweeps[0]));
  return std::move(sweeps[0]);
}

Candidate best_within(const Problem& problem, const Graph& graph, const std::vector<Candidate>& candidates,
                      double most_seconds) {
  const auto rank = [&](const Candidate& candidate) {
    return std::tuple(candidate.seconds > most_seconds, candidate.peak, candidate.seconds);
  };
  const Candidate& cheap = *std::ranges::min_element(candidates, {}, rank);
  Candidate best = cheap;
  for (const Candidate& costly : candidates) {
    if (costly.peak >= best.peak) continue;
    for (OpId low = 0, high = problem.backward_begin; high - low > problem.backward_begin / 256 + 1;) {
      const OpId middle = low + (high - low) / 2;
      Candidate spliced(problem, graph, splice(problem, costly.decisions, middle, cheap.decisions));
      (spliced.seconds <= most_seconds ? low : high) = middle;
      if (rank(spliced) < rank(best)) best = std::move(spliced);
    }
  }
  return best;
}

Candidate keep_tail(const Problem& problem, const Graph& graph, Candidate candidate) {
  const std::int64_t peak = candidate.peak;
  const Decisions keep_all(problem.tensors.size(), Decision::Keep);
  for (OpId low = 0, high = problem.backward_begin; high - low > problem.backward_begin / 512;) {
    const OpId middle = low + (high - low) / 2;
    Candidate trial(problem, graph, splice(problem, candidate.decisions, middle, keep_all));
    if (trial.peak <= peak) {
      candidate = std::move(trial);
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return candidate;
}

}  // namespace graphopt::plan
