// Layers that slide a window: convolution, im2col and max pooling.

#include <algorithm>
#include <limits>
#include <utility>

#include <fmt/ranges.h>

#include "kernels/layers.hpp"

namespace graphopt::kernels {
namespace {

using Finds = Convolution::Finds;

/// The image, the filter and the features, in the order of `Finds`.
using Triple = std::array<View, 3>;

Index positions_of(const Window& window, Index size, Index padding_after) {
  const Index room = size + window.padding + padding_after - window.dilation * (window.size - 1) - 1;
  return room < 0 ? 0 : room / window.stride + 1;
}

Index padding_after(const ConvolutionLayer& layer, std::size_t axis) {
  const Index amount =
      axis < layer.padding_after.size() ? layer.padding_after[axis] : layer.windows[axis].padding;
  check(Window{.padding = amount});
  return amount;
}

/// Narrows one axis of both to the pairs of elements that meet at one tap of a window.
void narrow_to_tap(View& image, View& features, Index axis, const Window& window, Index tap) {
  const Index shift = tap * window.dilation - window.padding;
  const auto steps_to = [&](Index pixel) {
    return std::clamp<Index>((pixel - shift + window.stride - 1) / window.stride, 0, features.dim(axis));
  };
  const Index first = steps_to(0);
  const Index count = steps_to(image.dim(axis)) - first;
  image = image.sliced(axis, count == 0 ? 0 : first * window.stride + shift, count, window.stride);
  features = features.sliced(axis, first, count);
}

void convolve_planes(Emitter& emit, const Convolution& convolution, const Triple& given) {
  const auto found = static_cast<std::size_t>(convolution.finds);
  std::vector<View> views;
  for (const View& view : given) {
    if (view.elements() > std::numeric_limits<int>::max()) fail("the shape {} is too large", view.shape());
    const bool needs_room = views.size() == found && !(view.is_contiguous() && view.element == Element::F32);
    views.push_back(needs_room ? emit.scratch(view.shape()) : emit.contiguous(view, Element::F32));
  }
  emit.emit({convolution, views});
  emit.assign(given.at(found), views[found]);
}

// A convolution of planes for each tap in depth, with the depth joined to the batch.
void convolve_volumes(Emitter& emit, const Convolution& planes, const Window& depth, Triple given) {
  const auto found = static_cast<std::size_t>(planes.finds);
  const View result = given.at(found);
  const View total = given.at(found) = emit.computed(0, result.shape());
  for (Index tap = 0; tap < depth.size; ++tap) {
    Triple parts{given[0], given[1].selected(2, tap), given[2]};
    narrow_to_tap(parts[0], parts[2], 2, depth, tap);
    if (parts[0].elements() == 0) continue;
    Triple flat = parts;
    for (const std::size_t i : {0U, 2U}) {
      View& part = parts.at(i) = parts.at(i).moved(2, 1);
      const Dims shape{part.dims[0] * part.dims[1], part.dims[2], part.dims[3], part.dims[4]};
      flat.at(i) = i == found ? emit.scratch(shape) : emit.reshape(part, shape);
    }
    convolve_planes(emit, planes, flat);
    if (planes.finds != Finds::Filter)
      emit.assign(parts.at(found), parts.at(found) + flat.at(found).reshaped(parts.at(found).shape()));
  }
  emit.assign(result, total);
}

void convolve_evenly_padded(Emitter& emit, Finds finds, std::vector<Window> windows, Index groups,
                            Triple given) {
  if (windows.size() == 1) {
    windows.insert(windows.begin(), Window{});
    for (View& view : given) view = view.unsqueezed(2);
  }
  const Convolution planes{finds, windows[windows.size() - 2], windows.back(), groups};
  windows.size() == 2 ? convolve_planes(emit, planes, given)
                      : convolve_volumes(emit, planes, windows[0], given);
}

// For the types that have no kernel: a plain sum for each tap, over [batch, groups, outputs, channels, ...].
void convolve_by_taps(Emitter& emit, Finds finds, const std::vector<Window>& windows, Index groups,
                      const Triple& given) {
  const auto found = static_cast<std::size_t>(finds);
  const View room = emit.scratch({given.at(found).elements()}, given.at(found).element);
  emit.assign(given.at(found), 0);
  for (Index tap = 0; tap < product({given[1].dims + 2, given[1].dims + given[1].rank}); ++tap) {
    Triple parts{in_groups(given[0], groups).unsqueezed(2), in_groups(given[1].unsqueezed(0), groups),
                 in_groups(given[2], groups).unsqueezed(3)};
    for (Index axis = 4, rest = tap; const Window& window : windows) {
      narrow_to_tap(parts[0], parts[2], axis, window, rest % window.size);
      parts[1] = parts[1].sliced(axis++, rest % window.size, 1);
      rest /= window.size;
    }
    const View& target = parts.at(found);
    const View sums = room.sliced(0, 0, target.elements()).reshaped(target.shape());
    emit.sum({{sums, parts.at((found + 1) % 3) * parts.at((found + 2) % 3)}});
    emit.assign(target, target + sums);
  }
}

/// The layer's windows with their sizes. Throws unless the shapes fit them.
std::vector<Window> checked_windows(const ConvolutionLayer& layer, const Triple& given) {
  const auto& [image, filter, features] = given;
  std::vector<Window> windows = layer.windows;
  const int rank = static_cast<int>(windows.size()) + 2;
  const Index groups = layer.groups;
  bool fits = rank >= 3 && rank <= 5 && image.rank == rank && filter.rank == rank && features.rank == rank &&
              groups >= 1 && filter.dims[0] % groups == 0 && image.dims[1] % groups == 0 &&
              image.dims[1] / groups == filter.dims[1] && features.dims[0] == image.dims[0] &&
              features.dims[1] == filter.dims[0];
  for (std::size_t i = 0; fits && i < windows.size(); ++i) {
    windows[i].size = filter.dims[2 + i];
    check(windows[i]);
    // The output padding of a transposed convolution may leave room for more.
    const Index room = positions_of(windows[i], image.dims[2 + i], padding_after(layer, i));
    fits = layer.is_transposed ? features.dims[2 + i] <= room : features.dims[2 + i] == room;
  }
  if (!fits)
    fail("an image of {} and a filter of {} do not give {}", image.shape(), filter.shape(), features.shape());
  return windows;
}

void solve(Emitter& emit, const ConvolutionLayer& layer, Finds finds, const Triple& given) {
  std::vector<Window> windows = checked_windows(layer, given);
  if (std::ranges::any_of(given, [](const View& view) { return view.elements() == 0; }))
    return emit.assign(given.at(static_cast<std::size_t>(finds)), 0);
  const auto& [image, filter, features] = given;
  if (image.element == Element::F64 || !is_float(image.element))
    return convolve_by_taps(emit, finds, windows, layer.groups, given);
  bool is_even = true;
  for (std::size_t i = 0; i < windows.size(); ++i)
    is_even &= positions_of(windows[i], image.dims[2 + i], windows[i].padding) == features.dims[2 + i];
  if (is_even) return convolve_evenly_padded(emit, finds, windows, layer.groups, given);

  // The kernel pads both ends alike, so any other padding is written out.
  Dims shape = image.shape();
  Dims before;
  for (std::size_t i = 0; i < windows.size(); ++i) {
    Window& window = windows[i];
    shape[2 + i] = (features.dims[2 + i] - 1) * window.stride + window.dilation * (window.size - 1) + 1;
    before.push_back(std::exchange(window.padding, 0));
  }
  const View padded = emit.scratch(shape);
  if (finds != Finds::Image) pad_with(emit, padded, image, before, 0);
  convolve_evenly_padded(emit, finds, windows, layer.groups, {padded, filter, features});
  if (finds == Finds::Image) unpad(emit, image, padded, before);
}

/// Calls `visit` with the part of the image and the patches that meet at each tap.
template <typename Visit>
void for_each_tap(const View& image, const View& patches, const ConvolutionLayer& layer, const Visit& visit) {
  if (layer.windows.size() != 2) fail("the op needs a window of two axes");
  const Window& rows = layer.windows[0];
  const Window& columns = layer.windows[1];
  for (const Window& window : layer.windows) check(window);
  Dims shape = image.shape();
  shape.resize(static_cast<std::size_t>(image.axis(-2)));
  shape.insert(shape.end(),
               {rows.size, columns.size, positions_of(rows, image.dim(-2), padding_after(layer, 0)),
                positions_of(columns, image.dim(-1), padding_after(layer, 1))});
  const View by_tap = patches.reshaped(shape);
  for (Index tap = 0; by_tap.elements() > 0 && tap < rows.size * columns.size; ++tap) {
    View pixels = image;
    View patch = by_tap.selected(-4, tap / columns.size).selected(-3, tap % columns.size);
    narrow_to_tap(pixels, patch, -2, rows, tap / columns.size);
    narrow_to_tap(pixels, patch, -1, columns, tap % columns.size);
    visit(pixels, patch);
  }
}

View as_volumes(View view, std::size_t axes) {
  if (view.rank == static_cast<int>(axes) + 1) view = view.unsqueezed(0);
  if (view.rank != static_cast<int>(axes) + 2)
    fail("a tensor of {} has no image of {} axes", view.shape(), axes);
  while (view.rank < 5) view = view.unsqueezed(2);
  return view;
}

}  // namespace

void check(const Window& window) {
  constexpr Index kMost = 1 << 24;
  if (std::min({window.size, window.stride, window.dilation}) < 1 || window.padding < 0 ||
      std::max({window.size, window.stride, window.dilation, window.padding}) > kMost)
    fail("a size, stride, dilation or padding is out of range");
}

// A transposed convolution is the gradient of an ordinary one, so its input has the role of the features.
void convolve(Emitter& emit, const ConvolutionLayer& layer, const View& output, const View& input,
              const View& filter) {
  layer.is_transposed ? solve(emit, layer, Finds::Image, {output, filter, input})
                      : solve(emit, layer, Finds::Features, {input, filter, output});
}

void convolution_gradients(Emitter& emit, const ConvolutionLayer& layer, const View& input,
                           const View& filter, const View& gradient, const View& of_input,
                           const View& of_filter) {
  if (layer.is_transposed) {
    if (of_input) solve(emit, layer, Finds::Features, {gradient, filter, of_input});
    if (of_filter) solve(emit, layer, Finds::Filter, {gradient, of_filter, input});
  } else {
    if (of_input) solve(emit, layer, Finds::Image, {of_input, filter, gradient});
    if (of_filter) solve(emit, layer, Finds::Filter, {input, of_filter, gradient});
  }
}

void unfold_patches(Emitter& emit, const View& patches, const View& image, const ConvolutionLayer& layer) {
  emit.assign(patches, 0);
  for_each_tap(image, patches, layer,
               [&](const View& pixels, const View& patch) { emit.assign(patch, pixels); });
}

void fold_patches(Emitter& emit, const View& image, const View& patches, const ConvolutionLayer& layer) {
  emit.assign(image, 0);
  for_each_tap(image, patches, layer,
               [&](const View& pixels, const View& patch) { emit.assign(pixels, pixels + patch); });
}

void max_pool(Emitter& emit, const Pooling& pooling, const View& pooled, const View& image,
              const View& positions) {
  const std::size_t axes = pooling.windows.size();
  if (axes < 1 || axes > 3) fail("the op needs a window of one to three axes");
  MaxPool pool{.is_adaptive = pooling.is_adaptive};
  for (std::size_t i = 0; i < axes; ++i) check(pool.windows[3 - axes + i] = pooling.windows[i]);
  const std::vector views{
      as_volumes(pooled, axes), as_volumes(image, axes),
      as_volumes(positions ? positions : emit.scratch(pooled.shape(), Element::I32), axes)};
  if (views[0].dims[0] != views[1].dims[0] || views[0].dims[1] != views[1].dims[1] ||
      views[2].shape() != views[0].shape() || (image.elements() == 0 && pooled.elements() > 0))
    fail("pooling {} does not give {}", image.shape(), pooled.shape());
  for (int axis = 2; axis < 5; ++axis)
    check(Window{.padding = std::max(views[0].dims[axis], views[1].dims[axis])});
  emit.emit({pool, views});
}

void max_pool_gradient(Emitter& emit, std::size_t axes, const View& of_image, const View& gradient,
                       const View& positions) {
  const auto as_rows = [&](const View& view) {
    const View volumes = as_volumes(view, axes);
    return emit.reshape(
        volumes, {volumes.dims[0], volumes.dims[1], volumes.dims[2] * volumes.dims[3] * volumes.dims[4]});
  };
  const View target = of_image.is_contiguous() ? of_image : emit.scratch(of_image.shape(), of_image.element);
  emit.assign(target, 0);
  emit.scatter(as_rows(target), 2, as_rows(positions), as_rows(gradient), Reduction::Sum);
  emit.assign(of_image, target);
}

}  // namespace graphopt::kernels
