#pragma once

// Whether a model's output holds probabilities, as its last ops tell.

#include "ir/program.hpp"

namespace graphopt::paddle {

struct OutputOrigin {
  OpId activation =
      kNone;              ///< A softmax or sigmoid, if the output is computed from nothing but such results.
  OpId obstacle = kNone;  ///< An op on the way that does more than move or average them.
  std::optional<std::int64_t> class_axis;  ///< Where the softmax's axis is in the output, if that is known.
};

OutputOrigin find_output_origin(const Program& program, ValueId output);

bool scales_by_one(const Program& program, const std::vector<OpId>& producers, const Op& op);

/// `softmax` for `pd_op.softmax_`.
std::string_view stem_of(const Op& op);

}  // namespace graphopt::paddle
