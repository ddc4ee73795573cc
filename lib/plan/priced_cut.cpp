#include <algorithm>
#include <array>
#include <tuple>

#include "plan/cuts.hpp"
#include "plan/min_cut.hpp"
#include "plan/segments.hpp"
#include "support/parallel.hpp"

namespace graphopt::plan {
namespace {

// The price at which replaying the whole forward pass costs as much as keeping all that it saves.
double break_even_price(const Problem& problem) {
  double seconds = 0;
  double bytes = 0;
  for (OpId id = 0; id < problem.backward_begin; ++id) seconds += problem.nodes[id].replay.seconds;
  for (const Tensor& tensor : problem.tensors) {
    if (tensor.saved && !tensor.resident) bytes += static_cast<double>(tensor.bytes);
  }
  return seconds > 0 && bytes > 0 ? seconds / bytes : 1;
}

// A cut counts only what is kept, not what its replays hold at once: at a high price it would keep the
// input alone and replay everything in one go. Checkpoints, which it may keep for free, bound the replays.
std::vector<bool> find_checkpoints(const Problem& problem) {
  const std::vector<OpId> last_read = last_forward_reads(problem);
  std::vector<bool> is_checkpoint(problem.tensors.size());
  for (const Segment segment : find_segments(problem)) {
    for (OpId id = segment.begin; id < segment.end; ++id) {
      for (const ValueId result : problem.nodes[id].results)
        is_checkpoint[result] = last_read[result] >= segment.end;
    }
  }
  return is_checkpoint;
}

}  // namespace

// A tensor on the sink's side is needed by the backward pass, and a node there is replayed.
Decisions priced_cut(const Problem& problem, double seconds_per_byte, const std::vector<bool>& free) {
  std::vector<Network::Vertex> vertex_of(problem.tensors.size(), kNone);
  Network::Vertex vertices = problem.backward_begin;
  for (OpId id = 0; id < problem.backward_begin; ++id) {
    for (const ValueId result : problem.nodes[id].results) {
      const Tensor& tensor = problem.tensors[result];
      const bool costs_nothing = tensor.resident || tensor.pinned || problem.is_small_constant(result) ||
                                 (free[result] && !tensor.stale && !tensor.is_view);
      // Needing a view is needing its base.
      if (!costs_nothing) vertex_of[result] = tensor.is_view ? vertex_of[tensor.base] : vertices++;
    }
  }

  Network network(vertices);
  for (OpId id = 0; id < problem.backward_begin; ++id) {
    const Node& node = problem.nodes[id];
    network.add_edge(network.source(), id,
                     node.replay.possible ? node.replay.seconds : double{Network::kInfinite});
    for (const Read read : node.replay.reads) {
      if (vertex_of[read.tensor] != kNone) {
        network.add_edge(vertex_of[read.tensor], id, Network::kInfinite);
      } else if (read.intact_until < problem.backward_begin) {
        network.add_edge(network.source(), id, Network::kInfinite);
      }
    }
    for (const ValueId result : node.results) {
      const Tensor& tensor = problem.tensors[result];
      if (vertex_of[result] == kNone) continue;
      if (tensor.saved) network.add_edge(vertex_of[result], network.sink(), Network::kInfinite);
      if (tensor.is_view) continue;
      const double keeping =
          tensor.stale ? Network::kInfinite : seconds_per_byte * static_cast<double>(tensor.bytes);
      network.add_edge(tensor.replayable ? id : network.source(), vertex_of[result], keeping);
    }
  }

  const std::vector<bool> sink_side = network.sink_side();
  Decisions decisions(problem.tensors.size(), Decision::Keep);
  for (ValueId id = 0; id < decisions.size(); ++id) {
    if (vertex_of[id] != kNone && sink_side[problem.tensors[id].producer])
      decisions[id] = Decision::Recompute;
  }
  return decisions;
}

Candidate best_within(const Problem& problem, const std::vector<Candidate>& candidates, double most_seconds) {
  const auto rank = [&](const Candidate& candidate) {
    return std::tuple(candidate.outcome.seconds > most_seconds, candidate.outcome.peak,
                      candidate.outcome.seconds);
  };
  const Candidate& cheap = *std::ranges::min_element(candidates, {}, rank);
  Candidate best = cheap;
  for (const Candidate& dear : candidates) {
    if (dear.outcome.peak >= best.outcome.peak) continue;
    for (OpId low = 0, high = problem.backward_begin; high - low > problem.backward_begin / 256 + 1;) {
      const OpId middle = low + (high - low) / 2;
      Decisions decisions = cheap.decisions;
      for (OpId id = 0; id < middle; ++id) {
        for (const ValueId result : problem.nodes[id].results) decisions[result] = dear.decisions[result];
      }
      Candidate blend(problem, std::move(decisions));
      (blend.outcome.seconds <= most_seconds ? low : high) = middle;
      if (rank(blend) < rank(best)) best = std::move(blend);
    }
  }
  return best;
}

std::vector<Candidate> sweep_prices(const Problem& problem) {
  constexpr std::array kFactors{1.0 / 16, 0.25, 0.5, 0.75, 1.0, 1.5, 2.0, 4.0, 16.0};
  const double unit = break_even_price(problem);
  std::array<std::vector<Candidate>, 2> sweeps;
  for_each_in_parallel(sweeps.size(), [&](std::size_t with_checkpoints) {
    std::vector<Candidate>& sweep = sweeps.at(with_checkpoints);
    const std::vector<bool> free =
        with_checkpoints != 0 ? find_checkpoints(problem) : std::vector<bool>(problem.tensors.size());
    if (with_checkpoints == 0) sweep.emplace_back(problem, Decisions(problem.tensors.size(), Decision::Keep));
    for (const double factor : kFactors) {
      Decisions decisions = priced_cut(problem, unit * factor, free);
      if (sweep.empty() || sweep.back().decisions != decisions)
        sweep.emplace_back(problem, std::move(decisions));
    }
  });
  std::ranges::move(sweeps[1], std::back_inserter(sweeps[0]));
  return std::move(sweeps[0]);
}

}  // namespace graphopt::plan
