#pragma once

// What Paddle's shape rules share. The rest of this folder has the rules.

#include "frameworks/shape_inference.hpp"

namespace graphopt::paddle {

using S = ShapeCall&;

/// Gives `rule` to each of `names`, which are separated by spaces.
void add_shapes(OpTable& ops, std::string_view names, const ShapeRule& rule);

/// A rule that is spelt as in `x=bm_ y=b_n -> out=bmn`. A letter stands for an axis, `*` for any number of
/// them, and `_` for one that does not matter or that the file gives. Axes of the same name are broadcast. A
/// name alone, as in `x -> out mask`, is short for `x=*`.
ShapeRule spelt(std::string_view pattern);

/// The axes from `first` up to `end`.
Sizes part_of(const Sizes& dims, std::size_t first, std::size_t end);
Sizes with_axis(Sizes dims, std::int64_t axis, const Size& size);
Sizes without_axis(Sizes dims, std::int64_t axis);
Sizes joined(Sizes a, const Sizes& b);

/// Where a slice starts, and how many elements it has.
std::pair<Size, Size> slice_of(const Size& length, const Size& start, const Size& end, const Size& step);

void add_tensor_shapes(OpTable& ops);
void add_layer_shapes(OpTable& ops);
void add_image_shapes(OpTable& ops);
void add_control_shapes(OpTable& ops);
void add_contents_rules(OpTable& ops);

}  // namespace graphopt::paddle
