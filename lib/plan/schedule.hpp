#pragma once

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

/// How the backward pass gets hold of a forward tensor.
enum class Decision : std::uint8_t { Keep, Recompute, Offload };
using Decisions = std::vector<Decision>;

/// Turns wishes into a schedule that is certain to give the same results. Views follow their bases, a wish
/// that cannot be granted safely becomes Keep, and each replay or fetch comes just before its first use.
Schedule make_schedule(const Problem& problem, const Decisions& wishes);

std::size_t count_steps(const Schedule& schedule, Step::Kind kind);

}  // namespace graphopt::plan
