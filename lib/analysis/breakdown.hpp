#pragma once

// What is alive at the peak.

#include <array>
#include <string>

#include "analysis/memory.hpp"

namespace graphopt {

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

/// Scopes are cut to the greatest depth at which there are at most `most`, and that many values are listed.
Breakdown break_down_peak(const Program& program, const Memory& memory, std::size_t most);

}  // namespace graphopt
