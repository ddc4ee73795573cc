#pragma once

#include "ir/program.hpp"

namespace graphopt {

enum class Merging : std::uint8_t {
  Nowhere,
  WhileAlive,    ///< Only into a value that is still needed, so that none lives longer.
  WithinPhases,  ///< So that even an unmarked clone stays apart from its original. Tiny constants merge
                 ///< anywhere.
  Anywhere,
};

struct SimplifyOptions {
  Merging merging = Merging::Nowhere;
  bool drops_copies = false;
  bool drops_unused = false;
  bool drops_asserts = false;
  bool keeps_only_outputs = false;  ///< Then writes to state and unused random draws count as unused too.
};

struct Simplified {
  Program program;  ///< Prepared.
  std::int64_t duplicates = 0;
  std::int64_t copies = 0;
  std::int64_t unused = 0;
  std::int64_t asserts = 0;
};

/// Common-subexpression elimination, copy propagation and dead-code elimination, on pure ops.
/// It leaves clones alone, and never makes two values share storage that is written or returned.
Simplified simplify(const Program& program, const SimplifyOptions& options);

}  // namespace graphopt
