#pragma once

// From decisions on which tensors to drop, to a plan that is certain to give the same results.

#include "plan/graph.hpp"

namespace graphopt::plan {

/// By run: whether it can be replayed after position `point` of `order`, for the sake of those buffers that
/// `is_dropped`. It cannot if an operand is overwritten before the last step that might need the replay.
std::vector<bool> find_legal_replays(const Graph& graph, const Order& order, std::size_t point,
                                     const std::vector<bool>& is_dropped);

/// Drops buffers after position `point`, and remakes each just before its next read. `remakes` has, by
/// buffer, a legal replay, a fetch, or kNone to keep it.
Order insert_remakes(const Graph& graph, const Order& order, std::size_t point,
                     std::vector<ActionId> remakes);

/// How the backward pass gets a forward tensor. A view goes where its base goes.
enum class Decision : std::uint8_t { Keep, Recompute, Offload };
using Decisions = std::vector<Decision>;  ///< By tensor.

/// The plan for `requested`, in which an illegal request becomes Keep. The ordering must be fixed.
Order legalize(const Problem& problem, const Graph& graph, const Decisions& requested);

/// Requested decisions, with the peak and the time of their plan.
struct Candidate {
  Candidate(const Problem& problem, const Graph& graph, Decisions requested);

  Decisions decisions;
  std::int64_t peak = 0;
  double seconds = 0;  ///< Transfers are left out.
};

}  // namespace graphopt::plan
