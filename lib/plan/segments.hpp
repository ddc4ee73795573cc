#pragma once

#include <vector>

#include "plan/simulate.hpp"

namespace graphopt::plan {

/// Forward nodes `begin` up to, not including, `end`, to be recomputed from what enters them.
struct Segment {
  OpId begin = 0;
  OpId end = 0;
  bool operator==(const Segment&) const = default;
};

/// For each tensor that owns storage, the last forward node that reads it or a view of it.
std::vector<OpId> last_forward_reads(const Problem& problem);

/// For each position in the forward pass, the bytes made before it and read from it on.
std::vector<std::int64_t> crossing_bytes(const Problem& problem);

/// Recomputes what a segment makes, except what later forward nodes read.
Decisions recompute_segments(const Problem& problem, const std::vector<Segment>& segments);

/// Segments with about the lowest peak that recomputing each node at most once allows, at the least time.
std::vector<Segment> find_segments(const Problem& problem);

}  // namespace graphopt::plan
