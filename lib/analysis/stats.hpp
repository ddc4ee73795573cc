#pragma once

#include <array>

#include "analysis/cost.hpp"
#include "analysis/memory.hpp"
#include "analysis/traffic.hpp"

namespace graphopt {

/// The figures that graphopt reports about a program.
struct Stats {
  std::size_t ops = 0;                    ///< Not counting those that only declare an input or output.
  std::array<std::size_t, 3> in_phase{};  ///< By Phase.
  Memory memory;
  std::string peak_place;
  Cost cost;
  std::string hardware;                ///< The preset that `cost` is for, if any.
  std::size_t unapplied_segments = 0;  ///< Marked for recomputation, in a program that recomputes nothing.
  std::optional<Traffic> exchange;
  Bindings dims;                         ///< The sizes that these figures, and any plan, are for.
  std::vector<std::string> unbound;      ///< With any of these, sizes and times are lower bounds.
  std::vector<std::string> unknown_ops;  ///< Distinct names.
};

Stats gather_stats(const Program& program, const Device& device);

}  // namespace graphopt
