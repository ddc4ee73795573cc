// Sampling an image at the points of a grid, from gathers and formulas.

#include <fmt/ranges.h>

#include "kernels/functions.hpp"
#include "kernels/images.hpp"

namespace graphopt::kernels {
namespace {

/// One neighbour along one axis, for each point: [batch, 1, points].
struct Neighbour {
  View position;
  View weight;  ///< 0 if it is outside the image.
  View slope;   ///< Of the weight, by the grid's coordinate.
};

/// Brings `place` within an axis as the border says, and multiplies `slope` by the derivative of that.
void confine(Emitter& emit, const GridSample& sample, double size, const View& place, const View& slope) {
  if (sample.border == Border::Zeros) return;
  const double start = sample.aligns_corners ? 0 : -0.5;
  const double span = sample.aligns_corners ? size - 1 : size;
  if (sample.border == Border::Reflect && span > 0) {
    const Formula distance = magnitude(place - start);
    const Formula rest(Function::Remainder, {distance, span});
    const Formula is_mirrored(Function::Remainder, {floor_of(distance / span), 2});
    emit.assign(slope, choose(equal(is_mirrored, less(place, start)), slope, slope * -1));
    emit.assign(place, choose(is_mirrored, span - rest, rest) + start);
  }
  emit.assign(slope, slope * is_between(place, 0, size - 1));
  emit.assign(place, clamped(place, 0, size - 1));
}

std::vector<Neighbour> neighbours_along(Emitter& emit, const GridSample& sample, const View& coordinates,
                                        double size) {
  const Element element = precision_for(sample.grid.element);
  const auto each = [&](F formula) { return emit.computed(formula, coordinates.shape(), element); };
  const View place =
      each(sample.aligns_corners ? (coordinates + 1) / 2 * (size - 1) : ((coordinates + 1) * size - 1) / 2);
  const View stretch = each((sample.aligns_corners ? size - 1 : size) / 2);
  const bool is_cubic = sample.interpolator == Interpolator::Cubic;
  if (!is_cubic) confine(emit, sample, size, place, stretch);
  const Formula below =
      call(sample.interpolator == Interpolator::Nearest ? Function::Round : Function::Floor, place);
  const Formula t = place - below;
  std::vector<Neighbour> neighbours;
  for (const auto& w : weights_of(sample.interpolator)) {
    const View at = each(below + static_cast<double>(std::ssize(neighbours) - (is_cubic ? 1 : 0)));
    if (is_cubic) confine(emit, sample, size, at, each(0));
    const Formula is_inside = is_between(at, -1, size);
    neighbours.push_back({emit.computed(choose(is_inside, at, 0), at.shape(), Element::I64),
                          each(choose(is_inside, w[0] + t * (w[1] + t * (w[2] + t * w[3])), 0)),
                          each(choose(is_inside, (w[1] + t * (2 * w[2] + t * (3 * w[3]))) * stretch, 0))});
  }
  return neighbours;
}

/// Calls `visit(neighbours, positions, pixels)` for each way to take one neighbour along every axis.
template <typename Visit>
void for_each_corner(Emitter& emit, const GridSample& sample, const Visit& visit) {
  const View& image = sample.image;
  const Index axes = sample.grid.dim(-1);
  if ((axes != 2 && axes != 3) || image.rank != axes + 2 || image.dims[0] != sample.grid.dim(0))
    fail("a grid of {} does not fit an image of {}", sample.grid.shape(), image.shape());
  if (image.elements() == 0 || sample.grid.elements() == 0) return;
  const Index batch = image.dims[0];
  const Index points = sample.grid.elements() / batch / axes;
  const View grid = emit.reshape(sample.grid, {batch, 1, points, axes});
  const View planes = emit.reshape(image, {batch, image.dims[1], image.elements() / batch / image.dims[1]});
  std::vector<std::vector<Neighbour>> by_axis;
  std::size_t corners = 1;
  for (Index axis = 0; axis < axes; ++axis) {
    by_axis.push_back(
        neighbours_along(emit, sample, grid.selected(3, axis), static_cast<double>(image.dim(-1 - axis))));
    corners *= by_axis.back().size();
  }
  const View positions = emit.scratch({batch, 1, points}, Element::I64);
  const View pixels = emit.scratch({batch, image.dims[1], points}, image.element);
  for (std::size_t corner = 0; corner < corners; ++corner) {
    std::vector<Neighbour> chosen;
    Formula position = 0;
    Index stride = 1;
    for (std::size_t rest = corner; const std::vector<Neighbour>& neighbours : by_axis) {
      position = position + chosen.emplace_back(neighbours[rest % neighbours.size()]).position *
                                static_cast<double>(stride);
      stride *= image.dim(-std::ssize(chosen));
      rest /= neighbours.size();
    }
    emit.assign(positions, position);
    emit.gather(pixels, planes.sliced(2, 0, 1), {{positions, planes.dims[2], planes.strides[2]}});
    visit(chosen, positions, pixels);
  }
}

/// The product of the weights, or its derivative by the coordinate `axis`.
Formula weight_of(const std::vector<Neighbour>& chosen, std::size_t axis = kMostRank) {
  Formula weight = 1;
  for (std::size_t i = 0; i < chosen.size(); ++i)
    weight = (i == axis ? chosen[i].slope : chosen[i].weight) * weight;
  return weight;
}

}  // namespace

void sample_grid(Emitter& emit, const GridSample& sample, const View& output) {
  const View total = emit.computed(0, output.shape(), precision_for(output.element));
  for_each_corner(emit, sample, [&](const auto& chosen, const View& /*positions*/, const View& pixels) {
    const View sums = total.reshaped(pixels.shape());
    emit.assign(sums, sums + pixels * weight_of(chosen));
  });
  emit.assign(output, total);
}

void grid_gradients(Emitter& emit, const GridSample& sample, const View& gradient, const View& of_image,
                    const View& of_grid) {
  const Element element = precision_for(gradient.element);
  const View image_total = emit.computed(0, sample.image.shape(), element);
  const View grid_total = emit.computed(0, sample.grid.shape(), element);
  const View dense = emit.contiguous(gradient, element);
  const View room = emit.scratch(gradient.shape(), element);
  for_each_corner(emit, sample, [&](const auto& chosen, const View& positions, const View& pixels) {
    const View slopes = dense.reshaped(pixels.shape());
    const View terms = room.reshaped(pixels.shape());
    if (of_image) {
      emit.assign(terms, slopes * weight_of(chosen));
      const Index area = image_total.elements() / pixels.dims[0] / pixels.dims[1];
      emit.scatter(image_total.reshaped({pixels.dims[0], pixels.dims[1], area}), 2, positions, terms,
                   Reduction::Sum);
    }
    if (!of_grid) return;
    const View over_channels = emit.summed(slopes * pixels, positions.shape(), element);
    const View by_axis = grid_total.reshaped({pixels.dims[0], 1, pixels.dims[2], std::ssize(chosen)});
    for (std::size_t axis = 0; axis < chosen.size(); ++axis) {
      const View sums = by_axis.selected(3, static_cast<Index>(axis));
      emit.assign(sums, sums + over_channels * weight_of(chosen, axis));
    }
  });
  if (of_image) emit.assign(of_image, image_total);
  if (of_grid) emit.assign(of_grid, grid_total);
}

}  // namespace graphopt::kernels
