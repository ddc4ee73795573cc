#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "plan/problem.hpp"

namespace graphopt::plan {

struct Step {
  enum class Kind : std::uint8_t {
    Run,      ///< The original node.
    Replay,   ///< The node again.
    Offload,  ///< Copies a tensor to the host.
    Fetch,    ///< Copies it back.
    Wait,     ///< Holds a tensor until it has been copied to the host.
  };
  Kind kind = Kind::Run;
  std::uint32_t id = 0;  ///< A node for the first two kinds, a tensor for the others.
  bool operator==(const Step&) const = default;
};

/// Each read gets the latest copy of its tensor: from the last Run, Replay or Fetch that made one.
using Schedule = std::vector<Step>;

inline std::size_t count_steps(const Schedule& schedule, Step::Kind kind) {
  return static_cast<std::size_t>(std::ranges::count(schedule, kind, &Step::kind));
}

/// Moves each fetch up to where the `distance`-th earlier group of fetches is needed, or to the start of the
/// backward pass. A group is the fetches that one op waits for.
Schedule prefetch(const Problem& problem, const Schedule& schedule, std::size_t distance);

}  // namespace graphopt::plan
