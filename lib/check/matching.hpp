#pragma once

// Pairs the ops of two programs by what they read and compute, whatever their names and order.

#include <vector>

#include "check/comparison.hpp"

namespace graphopt::check {

struct Matching {
  std::vector<OpId> twin_in_a;  ///< By op of B, or kNone; the next is by op of A.
  std::vector<OpId> twin_in_b;
  std::vector<bool> repeats;        ///< By op of B: it has no twin, but does what an op of A does.
  std::vector<std::string> change;  ///< By op of B: how it differs from its twin; empty if it does not.
};

/// An op that differs is still paired if its place is clear, so that one change does not spread to all later
/// ops.
Matching match_ops(const Comparison& comparison);

[[nodiscard]] bool has_renamed_inputs(const Program& a, const Program& b);

/// B with A's names for the inputs that were only renamed: those of the same kind and type, in order.
Program with_input_names_of(const Program& a, Program b);

}  // namespace graphopt::check
