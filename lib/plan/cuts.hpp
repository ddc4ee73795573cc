#pragma once

// The cheapest way to carry what later steps need across one point in time: by keeping it or by replaying it.
// It is a minimum cut, in which a byte kept has a price in seconds.

#include "plan/legalize.hpp"

namespace graphopt::plan {

struct CutProblem {
  explicit CutProblem(const Graph& graph)
      : has_run(graph.runs),
        may_replay(graph.runs),
        is_needed(graph.buffers.size()),
        is_free(graph.buffers.size()) {}

  /// For the point just after position `point` of `order`. Only outputs are free.
  CutProblem(const Graph& graph, const Order& order, std::size_t point);

  std::vector<bool> has_run;  ///< By run, as is the next.
  std::vector<bool> may_replay;
  std::vector<bool> is_needed;  ///< By buffer, as is the next.
  std::vector<bool> is_free;    ///< It is kept in any case, and so costs nothing.
};

struct Cut {
  std::vector<bool> is_replayed;  ///< By run.
  double seconds = 0;
  std::int64_t kept_bytes = 0;  ///< Free buffers aside.
};

/// Minimises the seconds of replays plus `seconds_per_byte` for each byte kept.
Cut cheapest_cut(const Graph& graph, const CutProblem& problem, double seconds_per_byte);

/// The cut that replays nothing.
Cut keep_everything(const Graph& graph, const CutProblem& problem);

/// The price at which two cuts cost the same.
inline double price_between(const Cut& roomy, const Cut& tight) {
  return (tight.seconds - roomy.seconds) / static_cast<double>(roomy.kept_bytes - tight.kept_bytes);
}

/// A price at which replaying everything costs about as much as keeping everything.
double break_even_price(const Graph& graph, const CutProblem& problem);

// The policies of `auto-recompute`, which cut between the forward and the backward pass.

/// Priced cuts over a range of prices, with and without checkpoints. The first candidate changes nothing.
std::vector<Candidate> sweep_prices(const Problem& problem, const Graph& graph);

/// The lowest peak within `most_seconds`. Identical layers switch to recomputation at the same price, so it
/// also bisects for the longest prefix of the forward pass that can take a costlier candidate's decisions.
Candidate best_within(const Problem& problem, const Graph& graph, const std::vector<Candidate>& candidates,
                      double most_seconds);

/// Keeps as long a tail of the forward pass as leaves the peak where it is. The backward pass frees those
/// tensors first, so recomputing them often costs time and saves nothing.
Candidate keep_tail(const Problem& problem, const Graph& graph, Candidate candidate);

/// Paddle's rules, made for decomposed gradients under a fusing compiler; docs/planning.md lists them.
Decisions fusion_cut(const Problem& problem, bool aggressive);

}  // namespace graphopt::plan
