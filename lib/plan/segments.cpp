#include "plan/segments.hpp"

#include <algorithm>
#include <numeric>
#include <optional>
#include <queue>

namespace graphopt::plan {
namespace {

bool can_be_recomputed(const Problem& problem, ValueId id) {
  const Tensor& tensor = problem.tensors[id];
  return tensor.replayable && !tensor.pinned && problem.nodes[tensor.producer].replay.possible;
}

/// The forward pass as a line, with running totals of the bytes that the backward pass reads.
struct Line {
  explicit Line(const Problem& problem)
      : crossing(crossing_bytes(problem)), recomputable(problem.backward_begin + 1), fixed(recomputable) {
    std::vector<bool> counted(problem.tensors.size());
    for (ValueId id = 0; id < problem.tensors.size(); ++id) {
      if (!problem.tensors[id].saved) continue;
      const ValueId owner = problem.owner(id);
      const Tensor& tensor = problem.tensors[owner];
      if (counted[owner] || !tensor.owns_storage()) continue;
      counted[owner] = true;
      (can_be_recomputed(problem, owner) ? recomputable : fixed)[tensor.producer + 1] += tensor.bytes;
    }
    std::partial_sum(recomputable.begin(), recomputable.end(), recomputable.begin());
    std::partial_sum(fixed.begin(), fixed.end(), fixed.begin());
  }

  std::vector<std::int64_t> crossing;
  std::vector<std::int64_t> recomputable;
  std::vector<std::int64_t> fixed;
};

// While a segment's gradients are computed, memory holds the earlier checkpoints, what cannot be recomputed
// so far, and the segment's own saved tensors. This finds cuts that keep that within `limit` with the fewest
// checkpoint bytes. The stretch after the last cut is not recomputed.
std::optional<std::vector<Segment>> cut_line(const Line& line, std::int64_t limit) {
  struct Cut {
    std::int64_t checkpoint_bytes;
    OpId position;
  };
  const auto is_worse = [](Cut a, Cut b) { return std::pair(a.checkpoint_bytes, a.position) > std::pair(b.checkpoint_bytes, b.position); };
  std::priority_queue<Cut, std::vector<Cut>, decltype(is_worse)> cuts(is_worse);
  cuts.push({0, 0});
  std::vector<OpId> previous(line.crossing.size(), 0);
  for (OpId position = 1; position < previous.size(); ++position) {
    const auto in_reach = [&](Cut cut) {
      return cut.checkpoint_bytes + line.fixed[position] + line.recomputable[position] - line.recomputable[cut.position] <= limit;
    };
    while (!cuts.empty() && !in_reach(cuts.top())) cuts.pop();
    if (cuts.empty()) return std::nullopt;
    previous[position] = cuts.top().position;
    cuts.push({std::min(cuts.top().checkpoint_bytes + line.crossing[position], limit + 1), position});
  }
  std::vector<Segment> segments;
  for (OpId end = previous.back(); end > 0; end = previous[end]) segments.push_back({previous[end], end});
  std::reverse(segments.begin(), segments.end());
  return segments;
}

std::int64_t lowest_limit(const Line& line) {
  std::int64_t low = 0;
  std::int64_t high = line.recomputable.back() + line.fixed.back();
  while (high - low > high / 256) {
    const std::int64_t middle = low + (high - low) / 2;
    if (cut_line(line, middle)) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return high;
}

}  // namespace

std::vector<OpId> last_forward_reads(const Problem& problem) {
  std::vector<OpId> last_read(problem.tensors.size(), 0);
  for (OpId id = 0; id < problem.backward_begin; ++id) {
    for (const Read read : problem.nodes[id].reads) last_read[read.tensor] = id;
  }
  for (OpId id = problem.backward_begin; id-- > 0;) {
    for (const ValueId result : problem.nodes[id].results) {
      const Tensor& tensor = problem.tensors[result];
      if (tensor.is_view) last_read[tensor.base] = std::max(last_read[tensor.base], last_read[result]);
    }
  }
  return last_read;
}

std::vector<std::int64_t> crossing_bytes(const Problem& problem) {
  const std::vector<OpId> last_read = last_forward_reads(problem);
  std::vector<std::int64_t> crossing(problem.backward_begin + 1);
  for (ValueId id = 0; id < problem.tensors.size(); ++id) {
    const Tensor& tensor = problem.tensors[id];
    if (!tensor.owns_storage() || tensor.producer >= last_read[id]) continue;
    // An overwritten tensor cannot be a checkpoint; what it stands on would have to be kept as well.
    const std::int64_t bytes = tensor.stale ? 4 * tensor.bytes : tensor.bytes;
    crossing[tensor.producer + 1] += bytes;
    crossing[last_read[id] + 1] -= bytes;
  }
  std::partial_sum(crossing.begin(), crossing.end(), crossing.begin());
  return crossing;
}

Fates recompute_segments(const Problem& problem, const std::vector<Segment>& segments) {
  const std::vector<OpId> last_read = last_forward_reads(problem);
  Fates fates(problem.tensors.size(), Fate::Keep);
  for (const Segment segment : segments) {
    for (OpId id = segment.begin; id < segment.end; ++id) {
      for (const ValueId result : problem.nodes[id].results) {
        if (last_read[result] < segment.end && !problem.is_small_constant(result)) fates[result] = Fate::Recompute;
      }
    }
  }
  return fates;
}

std::vector<Segment> find_segments(const Problem& problem) {
  // The line leaves out gradients and temporaries, so looser limits are tried too and judged by simulation.
  const Line line(problem);
  const std::int64_t lowest = lowest_limit(line);
  std::vector<std::pair<std::vector<Segment>, Outcome>> trials;
  trials.emplace_back(std::vector<Segment>{}, Candidate(problem, recompute_segments(problem, {})).outcome);
  for (const std::int64_t sixteenths : {16, 17, 18, 20, 22, 24, 28, 32, 40, 48, 64, 96}) {
    const auto segments = cut_line(line, lowest / 16 * sixteenths + lowest % 16);
    if (!segments || *segments == trials.back().first) continue;
    trials.emplace_back(*segments, Candidate(problem, recompute_segments(problem, *segments)).outcome);
  }
  const auto peak_of = [](const auto& trial) { return trial.second.peak; };
  const std::int64_t best_peak = peak_of(*std::ranges::min_element(trials, {}, peak_of));
  std::erase_if(trials, [&](const auto& trial) { return peak_of(trial) > best_peak + best_peak / 50; });
  return std::ranges::min_element(trials, {}, [](const auto& trial) { return trial.second.seconds; })->first;
}

}  // namespace graphopt::plan
