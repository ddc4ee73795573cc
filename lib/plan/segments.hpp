#pragma once

// Gradient checkpointing: the forward pass is cut into segments, each recomputed from what enters it.

#include <vector>

#include "plan/legalize.hpp"

namespace graphopt::plan {

using Segment = OpRange;

struct Segments {
  std::vector<Segment> all;

  /// A skip connection is a read that comes long after the tensor's previous use, as in a U-Net. Usually the
  /// tensor is kept. With this it is recomputed in its own segment, and its far reader's results are kept.
  bool recomputes_skips = false;
  bool operator==(const Segments&) const = default;
};

/// For each tensor that owns storage, the last forward node that reads it or a view of it.
std::vector<OpId> last_forward_reads(const Problem& problem);

/// For each position in the forward pass, the bytes made before it and, by `last_read`, read from it on.
std::vector<std::int64_t> crossing_bytes(const Problem& problem, const std::vector<OpId>& last_read);

/// By tensor: whether a segment makes it and must keep it for the sake of another.
std::vector<bool> find_checkpoints(const Problem& problem, const Segments& segments);

/// Recomputes what the segments make, except their checkpoints.
Decisions recompute_segments(const Problem& problem, const Segments& segments);

/// Segments with about the lowest peak that recomputing each node at most once allows, at the least time.
Segments find_segments(const Problem& problem, const Graph& graph);

}  // namespace graphopt::plan
