#pragma once

// Choosing what to recompute by a minimum cut between the forward and the backward pass.

#include <optional>

#include "plan/simulate.hpp"

namespace graphopt::plan {

/// Minimises the seconds of replays plus `seconds_per_byte` for each byte kept. Tensors marked `free` are
/// kept at no charge.
Decisions priced_cut(const Problem& problem, double seconds_per_byte, const std::vector<bool>& free);

/// Priced cuts over a range of prices, with and without checkpoints. The first candidate changes nothing.
std::vector<Candidate> sweep_prices(const Problem& problem);

/// The lowest peak within `most_seconds`. Identical layers change their minds at one price, so besides the
/// candidates it tries dearer ones on as much of the forward pass as time allows.
Candidate best_within(const Problem& problem, const std::vector<Candidate>& candidates, double most_seconds);

/// Paddle's rules, made for decomposed gradients under a fusing compiler; docs/passes.md lists them.
Decisions fusion_cut(const Problem& problem, bool aggressive);

}  // namespace graphopt::plan
