#pragma once

#include "ir/program.hpp"

namespace graphopt {

struct Simplified {
  Program program;  ///< Prepared.
  std::int64_t duplicates = 0;
  std::int64_t copies = 0;
  std::int64_t unused = 0;
};

/// Removes pure ops that repeat an earlier one, only copy their operand, or make nothing that is used.
/// It leaves clones alone, and never makes two values share storage that is written or returned.
Simplified simplify(const Program& program);

}  // namespace graphopt
