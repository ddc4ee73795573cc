#pragma once

#include <set>

#include "check/comparison.hpp"
#include "check/tiles/tiles.hpp"
#include "frameworks/named_lengths.hpp"

namespace graphopt::check {

/// Two programs, with the ops decomposed that cannot be cut as they are, and numbered so that B's tiles join
/// to A's values.
struct TiledComparison {
  TiledComparison(const Program& first, const Program& second, const NumberingOptions& options);

  bool has_masks_apart;
  std::set<std::string> assumes;  ///< The identities behind the decompositions, and the next.
  EqualLengths equal_lengths;
  Program a;
  Program b;
  TileMatcher tiles;
  Comparison comparison;
};

}  // namespace graphopt::check
