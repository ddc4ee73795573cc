#pragma once

// Finds the regions of a program that are worth cutting into tiles. docs/planning.md describes the method.

#include <memory>

#include "rewrite/pass_result.hpp"
#include "tiling/region.hpp"

namespace graphopt::tiling {

/// A program with disjoint regions, which can be unrolled with any counts.
struct Tileable {
  Dataflow flow;
  std::vector<Region> regions;
  bool has_early_gradients = false;  ///< In the first region.
  bool is_batch = false;             ///< The one region is the whole step.
};

// Each of these first decomposes the program for tiling. The ops that define `kept_whole` are not cut.

/// The regions around the largest values, the largest first.
Tileable find_regions(const Program& program, const std::vector<ValueId>& kept_whole);

/// The whole step along the first axis of its data. It has no region if some op mixes examples.
Tileable find_micro_batches(const Program& program, const std::vector<ValueId>& kept_whole);

/// The region around the largest of `values`, along its `axis`, or else along the best one.
Tileable find_region_around(const Program& program, const std::vector<ValueId>& values,
                            std::optional<std::int64_t> axis);

/// A tileable program with a count for each region.
struct Tiling {
  std::shared_ptr<const Tileable> tileable;
  std::vector<std::int64_t> counts;

  [[nodiscard]] Program unroll() const { return tiling::unroll(tileable->flow, tileable->regions, counts); }
};

/// Adds a note, a decision and counts for each region that is cut.
void report_tiling(const Tiling& tiling, PassLog& log);

/// How a value is tiled. Nothing if it exists whole.
std::optional<std::string> describe_tiles(const Tiling& tiling, ValueId value);

/// Why no region could do without the whole of a value. Empty if one could.
std::string why_whole(const Tileable& tileable, ValueId value);

/// The `tile` pass; docs/passes.md describes its options.
struct TileOptions {
  std::vector<std::string> values;  ///< Selectors.
  std::optional<std::int64_t> axis;
  std::int64_t count = 0;
  bool batch = false;
};
PassResult run_tile(const Program& program, const TileOptions& options);

}  // namespace graphopt::tiling
