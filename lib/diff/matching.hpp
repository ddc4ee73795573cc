#pragma once

// Pairs the ops and the inputs of two programs.

#include "check/comparison.hpp"

namespace graphopt::diff {

struct Matching {
  std::vector<OpId> match_in_a;  ///< By op of B, or kNone; the next is by op of A.
  std::vector<OpId> match_in_b;
  std::vector<bool> repeats;        ///< By op of B: it has no match, but does what an op of A does.
  std::vector<std::string> change;  ///< By op of B: how it differs from its match; empty if it does not.
};

/// Pairs ops by what they read and compute, whatever their names and order. An op that differs is still
/// paired if its place is clear, so that one change does not spread to all later ops. If it
/// `looks_for_layers`, an op that only reads an inserted layer's result in place of its operand has not
/// changed.
Matching match_ops(const check::Comparison& comparison, bool looks_for_layers = false);

/// B with A's names for the inputs that were only renamed: those of the same kind and type, in order,
/// and around any layer that one of the programs lacks. Nothing if there are none.
std::optional<Program> with_input_names_of(const Program& a, const Program& b);

struct TiledMatching {
  Matching matching;               ///< It pairs only ops that are the same.
  std::vector<std::size_t> tiles;  ///< By op of A: in how many tiles B runs it.
};

/// For a B that is equal to A up to rounding.
TiledMatching match_tiled_ops(const Program& a, const Program& b);

}  // namespace graphopt::diff
