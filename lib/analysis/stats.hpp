#pragma once

#include <array>
#include <string>

#include "analysis/cost.hpp"
#include "analysis/memory.hpp"
#include "analysis/peak_formulas.hpp"
#include "analysis/traffic.hpp"

namespace graphopt {

/// The figures that graphopt reports about a program.
struct Stats {
  std::size_t ops = 0;                    ///< Not counting those that only declare an input or output.
  std::array<std::size_t, 3> in_phase{};  ///< By Phase.
  Memory memory;
  std::string peak_place;
  std::optional<std::int64_t> late_peak;  ///< Of a Paddle program, by `peak_with_late_frees`.
  Cost cost;
  std::string hardware;                ///< The preset that `cost` is for, if any.
  std::size_t unapplied_segments = 0;  ///< Marked for recomputation, in a program that recomputes nothing.
  std::optional<Traffic> exchange;
  Bindings dims;                              ///< The sizes that these figures, and any plan, are for.
  std::vector<std::string> unbound;           ///< With any of these, sizes and times are lower bounds.
  std::vector<std::string> unbounded;         ///< Likewise. As in `Program`.
  std::vector<std::string> unknown_ops;       ///< Distinct names.
  std::optional<PeakFormulas> peak_formulas;  ///< Only on request.
};

Stats gather_stats(const Program& program, const Device& device);

/// Says which ops make sizes with no known bound.
std::string describe_unbounded(const std::vector<std::string>& places);

/// What is alive at the peak.
struct Breakdown {
  struct Scope {
    std::string name;  ///< Scopes that differ only in their numbers are one.
    std::size_t instances = 0;
    std::int64_t bytes = 0;
    std::array<std::int64_t, 4> by_use{};
  };
  std::vector<Scope> scopes;  ///< The largest first, as are the values.
  std::vector<LiveRange> largest;
  std::vector<std::string> scope_of_largest;
};

/// Scopes are cut to the greatest depth at which there are at most `most`, or else the smallest of the
/// outermost are merged, and that many values are listed.
Breakdown break_down_peak(const Program& program, const Memory& memory, std::size_t most);

}  // namespace graphopt
