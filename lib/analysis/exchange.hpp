#pragma once

// Which collectives carry a data-parallel program's gradients.

#include <vector>

#include "ir/program.hpp"

namespace graphopt {

/// Each vector is indexed by op.
struct GradientExchange {
  /// An exchange whose result reaches an optimizer op's gradient, and no output.
  std::vector<bool> feeds_update;

  /// Such an all-reduce of rank-local values, whose result is never combined with local values again. However
  /// gradients are fused, scaled or clipped around it, it only averages them.
  std::vector<bool> averages;

  /// An optimizer op whose gradient comes from an exchange, and so is the same on every rank.
  std::vector<bool> is_shared;
};

GradientExchange find_gradient_exchange(const Program& program);

/// How many ranks a program is for, or 0 if it does not say.
std::int64_t declared_ranks(const Program& program);

}  // namespace graphopt
