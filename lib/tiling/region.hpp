#pragma once

// A region is a set of ops that are cut along one axis, such as the tokens. It may have many parts that do
// not touch, such as the MLP of each layer, and it spans the forward and the backward pass.

#include <span>

#include "tiling/dataflow.hpp"

namespace graphopt::tiling {

/// What a region grows from.
struct Seed {
  std::vector<ValueId> values;
  Cut cut;
  std::int64_t least_elements = 0;  ///< Of a *large* value. The ops that touch one are the region's *core*.
};

struct Region {
  Seed seed;
  std::vector<Positions> positions;  ///< By op, as are the next two. Views have them too, but are no members.
  std::vector<bool> is_member;
  std::vector<bool> is_core;
  std::int64_t most_tiles = 0;
  std::int64_t max_offset = 0;  ///< The most by which a tensor's end lies off that of the region's axis.

  // Sizes of whole values, added up over the members.
  double inner_bytes = 0;   ///< Of those that only ever exist as tiles.
  double joined_bytes = 0;  ///< Of those whose tiles are concatenated.
  double sliced_bytes = 0;  ///< Of operands whose slices are copied.
  double summed_bytes = 0;  ///< Of those whose tiles are added.
  double widest_bytes = 0;  ///< Not a sum: of the tensors that one member has in tiles.
  std::int64_t members = 0;
  bool is_one_loop_deep = false;  ///< No op of the core waits for all tiles of another.
};

/// Grows a region until ops say that they must stay whole. It leaves out those that are `taken`.
Region grow_region(const Dataflow& flow, const Seed& seed, const std::vector<bool>& taken);

/// The cuts along each axis of a value, and of its reshapes.
std::vector<Cut> cuts_of(const Dataflow& flow, ValueId value);

/// Where a tile of a value comes from.
enum class TileSource : std::uint8_t {
  Tile,   ///< A member's tile is it.
  View,   ///< It is a view of a tile of another value.
  Fill,   ///< It has one number throughout.
  Slice,  ///< It is sliced from the whole.
};
TileSource tile_source(const Dataflow& flow, const Region& region, ValueId value, const Position& position);

/// Groups the members of disjoint regions into loops: sets of ops that run together for one tile after
/// another.
///
/// An op's *level* counts the times that all tiles of something must be done before it can start. Members
/// that hand tiles to each other on one level form a loop, so no loop waits for itself.
struct Loops {
  Loops(const Dataflow& flow, std::span<const Region* const> regions);

  /// Whether a whole op needs no more of a member's result than a shape that is known, so that any tensor of
  /// that type will do.
  [[nodiscard]] bool takes_stand_in(const Dataflow& flow, const Op& op, Slot slot) const;

  struct Edge {
    OpId from = kNone;
    bool is_tile = false;  ///< Each tile needs only one tile of `from`.
  };

  std::vector<const Region*> region_of;  ///< By op, as are the next four. Null for an op that stays whole.
  std::vector<std::vector<Edge>> edges;
  std::vector<bool> is_skipped;  ///< A view, fill or pack that is needed only in tiles.
  std::vector<std::uint32_t> level;
  std::vector<OpId> leader;           ///< The last op of its loop, or itself.
  std::vector<bool> is_needed_whole;  ///< By value.
};

/// A head's backward ops cannot follow its forward ops tile by tile if they wait for the gradient of the
/// loss. But if that is a scalar in which they are linear, they can take 1 for it, and their results be
/// scaled later. Returns that program with a seed for it, or nothing.
std::optional<std::pair<Program, Seed>> take_gradients_early(const Dataflow& flow, const Region& region);

/// The program with each region's loops unrolled. A region with a count of 1 stays whole.
Program unroll(const Dataflow& flow, std::span<const Region> regions, std::span<const std::int64_t> counts);

}  // namespace graphopt::tiling
