#pragma once

// The cheapest way to carry what later steps need across one moment: by keeping it or by replaying it.

#include "plan/search/graph.hpp"

namespace graphopt::plan {

struct Crossing {
  explicit Crossing(const Graph& graph)
      : has_run(graph.runs),
        may_replay(graph.runs),
        is_needed(graph.buffers.size()),
        is_free(graph.buffers.size()) {}

  std::vector<bool> has_run;  ///< By run, as is the next.
  std::vector<bool> may_replay;
  std::vector<bool> is_needed;  ///< By buffer, as is the next.
  std::vector<bool> is_free;    ///< It is there in any case.
};

struct Cut {
  std::vector<bool> is_replayed;  ///< By run.
  double seconds = 0;
  std::int64_t kept_bytes = 0;  ///< Free buffers aside.
};

/// Minimises the seconds of replays plus `seconds_per_byte` for each byte kept.
Cut cheapest_cut(const Graph& graph, const Crossing& crossing, double seconds_per_byte);

/// A price at which replaying everything costs about as much as keeping everything.
double break_even_price(const Graph& graph, const Crossing& crossing);

}  // namespace graphopt::plan
