#pragma once

#include "analysis/device.hpp"
#include "ir/program.hpp"

namespace graphopt {

/// Gives each transfer that needs a wait exactly one, as late as is safe, unless it has one in time already.
/// A fetch is awaited before its first reader. A copy to the host is awaited after the last reader of its
/// source, which can then be freed at once. No value lives longer for it.
void place_waits(Program& program);

/// Holds each offloaded value until its copy has ended by `device`'s rates, so that kernels need not stall
/// for it. It stops short near the peak, and at the end of the forward pass.
void delay_waits(Program& program, const Device& device);

}  // namespace graphopt
