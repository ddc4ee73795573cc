#pragma once

// The cheapest way to carry what later steps need across one point in time: by keeping it or by replaying it.
// It is a minimum cut, in which a byte kept has a price in seconds.

#include "plan/graph.hpp"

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

}  // namespace graphopt::plan
