#pragma once

// Averages a bucket of vectors over the ranks.

#include "rewrite/staged_math.hpp"

namespace graphopt {

/// What a rank sends of one compressed gradient.
struct SparseGradient {
  std::int64_t elements = 0;
  ValueId positions = kNone;
  ValueId entries = kNone;
  ValueId spread = kNone;  ///< The same with zeros between them; needed only if some stage does not gather.
};

/// By one all-reduce. The vectors have one element type.
std::vector<ValueId> average_dense(StagedMath& math, const RankGroup& group,
                                   const std::vector<ValueId>& vectors);

/// By two all-gathers, or by one all-reduce. A ramp that has both kinds of stage makes all three calls at
/// every step, and those that a stage does not use carry one element.
std::vector<ValueId> average_selected(StagedMath& math, const DgcSettings& settings,
                                      const std::vector<SparseGradient>& selections);

}  // namespace graphopt
