#pragma once

#include "analysis/device.hpp"
#include "ir/program.hpp"

namespace graphopt {

struct Cost {
  double seconds = 0;
  double flops = 0;
  double memory_bytes = 0;
  double link_bytes = 0;
  double collective_bytes = 0;  ///< Handed to collectives by this rank, once any ramp has ended.

  Cost& operator+=(const Cost& other);
};

/// What a rank hands to a collective at a stage of the ramp, or at the last if there are fewer.
std::int64_t bytes_sent(const Program& program, const Op& op, std::size_t stage = kNone);

/// A roofline: the slower of the op's arithmetic and its memory traffic, unfused, and its launch. Views are
/// free.
Cost cost_of(const Program& program, const Op& op, const Device& device);

/// How many times longer than modelled the ops in the program's profile took, all told.
double measured_slowdown(const Program& program, const Device& device);

/// Ops run one after another. Where the framework lets transfers run beside them, those queue on one link,
/// and an op waits for a fetch that it reads, or for a copy to the host before the original can be freed.
Cost cost_of(const Program& program, const Device& device);

}  // namespace graphopt
