#pragma once

// Where tensors are cut, and how a cut passes through an op by its rule.

#include "frameworks/tiling_rule.hpp"

namespace graphopt {

/// Where a tensor is cut. Taken in row-major order, its elements are `outer` × `size` × the rest, and a tile
/// has some of the `size`. A reshape therefore keeps a cut as it is.
struct Cut {
  Extent outer;
  Extent size;
  bool operator==(const Cut&) const = default;
};

/// The axis that a cut lies in, and the part of `Cut::outer` that is within that axis.
struct AxisCut {
  std::size_t axis = 0;
  Extent outer;
};

/// Nothing if the cut spans several axes.
std::optional<AxisCut> locate(const Shape& shape, const Cut& cut);

/// The shape of a tile with `length` of the cut's size. The cut must lie in one axis.
Shape tile_shape(Shape shape, const Cut& cut, const Extent& length);

/// Of part `index`, when a dynamic size is split into `count` parts. The longer ones come first.
Extent part_length(const Extent& size, std::int64_t index, std::int64_t count);

/// The sum of `lengths`, if they are one multiple of each part of a dynamic size, in order.
std::optional<Extent> joined_length(const std::vector<Extent>& lengths);

/// One way to cut an op.
struct OpCut {
  std::vector<std::optional<Cut>> cuts;  ///< By place. A result without one is a sum over the tiles.
  Factor factor = kWhole;
  Extent outer;            ///< Within the factor.
  bool in_window = false;  ///< It is along the axis of a slice, where each tensor has its own size.
};

/// How the op must be cut if one of its tensors is. `shapes` are the rule's, or those of a tile of the op.
std::optional<OpCut> cut_op(const TilingRule& rule, const std::vector<std::optional<Shape>>& shapes,
                            TensorIndex place, const Cut& cut);

}  // namespace graphopt
