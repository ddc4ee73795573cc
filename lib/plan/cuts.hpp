#pragma once

// The policies of `auto-recompute`: minimum cuts between the forward and the backward pass.

#include "plan/legalize.hpp"

namespace graphopt::plan {

/// Priced cuts over a range of prices, with and without checkpoints. The first candidate changes nothing.
std::vector<Candidate> sweep_prices(const Problem& problem, const Graph& graph);

/// The lowest peak within `most_seconds`. Identical layers switch to recomputation at the same price, so it
/// also bisects for the longest prefix of the forward pass that can take a costlier candidate's decisions.
Candidate best_within(const Problem& problem, const Graph& graph, const std::vector<Candidate>& candidates,
                      double most_seconds);

/// Keeps as long a tail of the forward pass as leaves the peak where it is. The backward pass frees those
/// tensors first, so recomputing them often costs time and saves nothing.
Candidate keep_tail(const Problem& problem, const Graph& graph, Candidate candidate);

/// Paddle's rules, made for decomposed gradients under a fusing compiler; docs/passes.md lists them.
Decisions fusion_cut(const Problem& problem, bool aggressive);

}  // namespace graphopt::plan
