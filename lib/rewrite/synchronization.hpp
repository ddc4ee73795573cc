#pragma once

// The ops that order an asynchronous executor: waits for transfers, and fences.

#include <vector>

#include "analysis/device.hpp"
#include "ir/program.hpp"
#include "plan/schedule.hpp"

namespace graphopt {

/// Gives each transfer that needs a wait exactly one, as late as is safe, unless it has one in time already.
/// A fetch is awaited before its first reader. A copy to the host is awaited after the last reader of its
/// source, which can then be freed at once. No value lives longer for it.
void place_waits(Program& program);

/// Holds each offloaded value until its copy has ended by `device`'s rates, so that kernels need not stall
/// for it. It stops short near the peak, and at the end of the forward pass.
void delay_waits(Program& program, const Device& device);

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
