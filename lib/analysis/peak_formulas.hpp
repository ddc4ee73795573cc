#pragma once

// The peak as a function of the named dynamic dimensions, so that a caller can tell it at other sizes.

#include "ir/polynomial.hpp"
#include "ir/program.hpp"

namespace graphopt {

/// Each list has sums of bytes. At any sizes, the peak is at most the largest of them.
struct PeakFormulas {
  std::vector<std::vector<Polynomial>> by_gpu;
  std::vector<Polynomial> total;
};

PeakFormulas find_peak_formulas(const Program& program);

}  // namespace graphopt
