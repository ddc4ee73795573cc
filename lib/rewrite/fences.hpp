#pragma once

#include <vector>

#include "ir/program.hpp"
#include "plan/schedule.hpp"

namespace graphopt {

/// Holds a run of added steps back until the backward pass has reached them.
struct Fence {
  std::size_t step = 0;    ///< The first of the run.
  ValueId anchor = kNone;  ///< A gradient computed just before.
  std::vector<ValueId> tensors;
  std::vector<ValueId> host_copies;  ///< Tensors whose offloaded copy is held back.
};

/// An executor that runs whatever is ready would start a clone as soon as its checkpoint exists, and save
/// nothing. This picks, in the order of the schedule, one operand to fence for each step that could.
/// Pinned host memory is fenced only if `fence_host_copies`, since a fence is an op for ordinary memory.
std::vector<Fence> place_fences(const Program& program, const plan::Problem& problem,
                                const plan::Schedule& schedule, bool fence_host_copies);

}  // namespace graphopt
