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

// For each position in the forward pass, what the backward pass holds of its own making, gradients above all,
// when it lets go of the tensors made just before that position.
std::vector<std::int64_t> backward_bytes(const Problem& problem, const Graph& graph) {
  std::vector<ActionId> last_read(graph.buffers.size());
  std::vector<std::int64_t> live(graph.runs + 1);
  for (BufferId id = 0; id < graph.buffers.size(); ++id) {
    const Buffer& buffer = graph.buffers[id];
    for (const ActionId reader : graph.readers[id])
      last_read[id] = reader < graph.runs ? reader : last_read[id];
    if (buffer.is_output) last_read[id] = graph.runs - 1;
    if (buffer.run < problem.backward_begin) continue;
    live[buffer.run] += buffer.bytes;
    live[std::max(last_read[id], buffer.run) + 1] -= buffer.bytes;
  }
  std::partial_sum(live.begin(), live.end(), live.begin());
  std::vector<std::int64_t> bytes(problem.backward_begin + 1);
  for (ActionId run = 0; run < problem.backward_begin; ++run) {
    for (const BufferId id : graph.makes[run]) bytes[run + 1] = std::max(bytes[run + 1], live[last_read[id]]);
  }
  return bytes;
}

/// The forward pass's reads, with skip connections set apart.
struct Skips {
  explicit Skips(const Problem& problem)
      : last_near_read(problem.tensors.size()), is_source(problem.tensors.size()), is_target(is_source) {
    const OpId far =
        std::max<OpId>(4, problem.backward_begin / 16);  // longer than a residual block, in a deep model
    for (OpId id = 0; id < problem.backward_begin; ++id) {
      bool reads_a_skip = false;
      for (const Read read : problem.nodes[id].reads) {
        const ValueId owner = problem.owner(read.tensor);
        const Tensor& tensor = problem.tensors[owner];
        if (!tensor.owns_storage() || tensor.producer == kNone || problem.is_small_constant(owner)) continue;
        if (id - std::max(last_near_read[owner], tensor.producer) > far) {
          is_source[owner] = reads_a_skip = true;
        } else {
          last_near_read[owner] = id;
        }
      }
      for (const ValueId result : problem.nodes[id].results) is_target[result] = reads_a_skip;
    }
  }

  std::vector<OpId> last_near_read;  ///< By tensor, as are the next two.
  std::vector<bool> is_source;       ///< It is read across a skip connection.
  std::vector<bool> is_target;       ///< Its node is the far reader.
};

/// The forward pass as a line, with running totals of the bytes that the backward pass reads.
struct Line {
  /// `is_kept` marks tensors that stay wherever the cuts are. They count once, however many cuts they cross.
  Line(const Problem& problem, const Graph& graph, std::vector<OpId> last_read,
       const std::vector<bool>& is_kept)
      : recomputable(problem.backward_begin + 1), fixed(recomputable) {
    for (ValueId id = 0; id < problem.tensors.size(); ++id) {
      const Tensor& tensor = problem.tensors[id];
      if (!tensor.owns_storage() || !(tensor.saved || is_kept[id])) continue;
      (can_be_recomputed(problem, id) && !is_kept[id] ? recomputable : fixed)[tensor.producer + 1] +=
          tensor.bytes;
      if (is_kept[id]) last_read[id] = 0;
    }
    crossing = crossing_bytes(problem, last_read);
    std::partial_sum(recomputable.begin(), recomputable.end(), recomputable.begin());
    std::partial_sum(fixed.begin(), fixed.end(), fixed.begin());
    std::ranges::transform(fixed, backward_bytes(problem, graph), fixed.begin(), std::plus());
  }

  std::vector<std::int64_t> crossing;
  std::vector<std::int64_t> recomputable;
  std::vector<std::int64_t> fixed;  ///< What no cut changes: masks and the like, and the gradients.
};

// While a segment's gradients are computed, memory holds the earlier checkpoints, the fixed bytes,
// and the segment's own saved tensors. This finds cuts that keep that within `limit` with the fewest
// checkpoint bytes. The stretch after the last cut is not recomputed. A segment's own gradients may or may
// not need the checkpoint that ends it; `frees_checkpoint` assumes that they do not.
std::optional<std::vector<Segment>> cut_line(const Line& line, std::int64_t limit, bool frees_checkpoint) {
  struct Cut {
    std::int64_t checkpoint_bytes;
    OpId position;
  };
  const auto is_worse = [](Cut a, Cut b) {
    return std::pair(a.checkpoint_bytes, a.position) > std::pair(b.checkpoint_bytes, b.position);
  };
  std::priority_queue<Cut, std::vector<Cut>, decltype(is_worse)> cuts(is_worse);
  cuts.push({0, 0});
  std::vector<OpId> previous(line.crossing.size(), 0);
  for (OpId position = 1; position < previous.size(); ++position) {
    const auto in_reach = [&](Cut cut) {
      return cut.checkpoint_bytes + line.fixed[position] + line.recomputable[position] -
                 line.recomputable[cut.position] <=
             limit;
    };
    Cut best = cuts.top();
    while (!cuts.empty() && !in_reach(cuts.top())) cuts.pop();
    if (!frees_checkpoint || position + 1 == previous.size()) {
      if (cuts.empty()) return std::nullopt;
      best = cuts.top();
    }
    if (best.checkpoint_bytes > limit) return std::nullopt;
    previous[position] = best.position;
    cuts.push({best.checkpoint_bytes + line.crossing[position], position});
  }
  std::vector<Segment> segments;
  for (OpId end = previous.back(); end > 0; end = previous[end]) segments.push_back({previous[end], end});
  std::reverse(segments.begin(), segments.end());
  return segments;
}

std::int64_t lowest_limit(const Line& line, bool frees_checkpoint) {
  std::int64_t low = 0;
  std::int64_t high = line.recomputable.back() + std::ranges::max(line.fixed);
  while (high - low > high / 256) {
    const std::int64_t middle = low + (high - low) / 2;
    if (cut_line(line, middle, frees_checkpoint)) {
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
    for (const Read read : problem.nodes[id].reads) last_read[problem.owner(read.tensor)] = id;
  }
  return last_read;
}

std::vector<std::int64_t> crossing_bytes(const Problem& problem, const std::vector<OpId>& last_read) {
  std::vector<std::int64_t> crossing(problem.backward_begin + 1);
  for (ValueId id = 0; id < problem.tensors.size(); ++id) {
    const Tensor& tensor = problem.tensors[id];
    if (!tensor.owns_storage() || tensor.producer >= last_read[id]) continue;
    // A penalty: an overwritten tensor cannot be a checkpoint, so its operands would have to be kept instead.
    const std::int64_t bytes = tensor.overwritten() ? 4 * tensor.bytes : tensor.bytes;
    crossing[tensor.producer + 1] += bytes;
    crossing[last_read[id] + 1] -= bytes;
  }
  std::partial_sum(crossing.begin(), crossing.end(), crossing.begin());
  return crossing;
}

std::vector<bool> find_checkpoints(const Problem& problem, const Segments& segments) {
  const std::optional<Skips> skips = segments.recomputes_skips ? std::optional<Skips>(problem) : std::nullopt;
  const std::vector<OpId> last_read = skips ? skips->last_near_read : last_forward_reads(problem);
  std::vector<bool> is_checkpoint(problem.tensors.size());
  for (const Segment segment : segments.all) {
    for (OpId id = segment.begin; id < segment.end; ++id) {
      for (const ValueId result : problem.nodes[id].results)
        is_checkpoint[result] = last_read[result] >= segment.end || (skips && skips->is_target[result]);
    }
  }
  return is_checkpoint;
}

Decisions recompute_segments(const Problem& problem, const Segments& segments) {
  const std::vector<bool> is_checkpoint = find_checkpoints(problem, segments);
  Decisions decisions(problem.tensors.size(), Decision::Keep);
  for (const Segment segment : segments.all) {
    // A segment's last results are kept, even where no forward node follows.
    for (OpId id = segment.begin; id + 1 < segment.end; ++id) {
      for (const ValueId result : problem.nodes[id].results) {
        if (!is_checkpoint[result] && !problem.is_small_constant(result))
          decisions[result] = Decision::Recompute;
      }
    }
  }
  return decisions;
}

Segments find_segments(const Problem& problem, const Graph& graph) {
  std::vector<std::pair<Segments, Candidate>> trials;
  const auto try_out = [&](const Segments& segments) {
    if (std::ranges::none_of(trials, [&](const auto& trial) { return trial.first == segments; }))
      trials.emplace_back(segments, Candidate(problem, graph, recompute_segments(problem, segments)));
  };
  // The line leaves out the temporaries of replays, so looser limits are tried too, and each plan is
  // measured.
  const auto try_limits = [&](const Line& line, bool recomputes_skips) {
    for (const bool frees_checkpoint : {false, true}) {
      const std::int64_t lowest = lowest_limit(line, frees_checkpoint);
      for (const std::int64_t sixteenths : {0, 1, 2, 4, 6, 10, 16}) {
        if (const auto segments = cut_line(line, lowest + lowest / 16 * sixteenths, frees_checkpoint))
          try_out({*segments, recomputes_skips});
      }
    }
  };
  const auto peak_of = [](const auto& trial) { return trial.second.peak; };
  const auto lowest_peak = [&] { return peak_of(*std::ranges::min_element(trials, {}, peak_of)); };

  try_out({});
  try_limits(Line(problem, graph, last_forward_reads(problem), std::vector<bool>(problem.tensors.size())),
             false);
  const Skips skips(problem);
  std::int64_t skip_bytes = 0;
  for (ValueId id = 0; id < problem.tensors.size(); ++id)
    skip_bytes += skips.is_source[id] ? problem.tensors[id].bytes : 0;
  if (skip_bytes > lowest_peak() / 16) {  // smaller skips, such as a shared mask, are not worth the trials
    try_limits(Line(problem, graph, skips.last_near_read, skips.is_source), false);
    try_limits(Line(problem, graph, skips.last_near_read, skips.is_target), true);
  }
  const std::int64_t best_peak = lowest_peak();
  std::erase_if(trials, [&](const auto& trial) { return peak_of(trial) > best_peak + best_peak / 50; });
  return std::ranges::min_element(trials, {}, [](const auto& trial) { return trial.second.seconds; })->first;
}

}  // namespace graphopt::plan
