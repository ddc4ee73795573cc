#pragma once

#include "check/comparison.hpp"
#include "check/tiles.hpp"

namespace graphopt::check {

/// Two programs, with the ops decomposed that cannot be cut as they are, and numbered so that B's tiles join
/// to A's values.
struct TiledComparison {
  TiledComparison(const Program& first, const Program& second, const NumberingOptions& options);

  bool has_masks_apart;
  Program a;
  Program b;
  TileMatcher tiles;
  Comparison comparison;
};

struct TiledMatching {
  Matching matching;               ///< It pairs only ops that are the same.
  std::vector<std::size_t> tiles;  ///< By op of A: in how many tiles B runs it.
};

/// For a B that is equal to A up to rounding.
TiledMatching match_tiled_ops(const Program& a, const Program& b);

}  // namespace graphopt::check
