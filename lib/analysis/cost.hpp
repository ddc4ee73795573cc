#pragma once

#include "ir/program.hpp"

namespace graphopt {

struct Device {
  double flops_per_second = 400e12;
  double bytes_per_second = 3e12;
  double link_bytes_per_second = 25e9;  ///< Between device and host.
};

struct Cost {
  double seconds = 0;
  double flops = 0;
  double memory_bytes = 0;
  double link_bytes = 0;
  double collective_bytes = 0;  ///< Handed to collectives by this rank.

  Cost& operator+=(const Cost& other);
};

/// A roofline: the slower of the op's arithmetic and its memory traffic, unfused. Views are free.
Cost cost_of(const Program& program, const Op& op, const Device& device);

/// Ops run one after another, transfers too.
Cost cost_of(const Program& program, const Device& device);

}  // namespace graphopt
