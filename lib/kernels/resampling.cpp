// Interpolation, average pooling, padding, flips and rolls are all sparse matrices that are known beforehand.
// The gradient of each is its transpose, so it too is a gather, and no sum depends on timing.

#include <algorithm>

#include <fmt/ranges.h>

#include "kernels/bodies.hpp"
#include "kernels/images.hpp"

namespace graphopt::kernels {
namespace {

using Taps = std::vector<Resampling::Tap>;
using Place = Resampling::Place;

constexpr Index kMostTaps = 1 << 24;

Dims last_axes(std::size_t count) {
  Dims axes;
  for (auto axis = -static_cast<Index>(count); axis < 0; ++axis) axes.push_back(axis);
  return axes;
}

/// For each row of the matrix of one axis, or of its transpose, the taps.
std::vector<Taps> matrix_of(const Resampling& resampling, Place place, bool is_transposed) {
  if (std::max(place.length, place.source_length) > kMostTaps)
    cannot_run("an axis is longer than {}", kMostTaps);
  std::vector<Taps> rows(static_cast<std::size_t>(is_transposed ? place.source_length : place.length));
  Index count = 0;
  for (; place.position < place.length && place.source_length > 0; ++place.position) {
    for (const auto& [from, weight] : resampling.taps(place)) {
      if (from < 0 || from >= place.source_length) fail("the op reaches beyond its operand");
      if (++count > kMostTaps) cannot_run("the op has more than {} weights along one axis", kMostTaps);
      if (weight == 0) continue;
      rows[static_cast<std::size_t>(is_transposed ? from : place.position)].push_back(
          {is_transposed ? place.position : from, weight});
    }
  }
  return rows;
}

bool is_identity(const std::vector<Taps>& rows) {
  Index position = 0;
  return std::ranges::all_of(rows, [&](const Taps& taps) {
    return taps.size() == 1 && taps[0].from == position++ && taps[0].weight == 1;
  });
}

void multiply_axis(Emitter& emit, const View& output, const View& input, int axis,
                   const std::vector<Taps>& rows) {
  std::vector<Index> starts{0};
  std::vector<Index> columns;
  std::vector<double> weights;
  for (const Taps& taps : rows) {
    for (const auto& [from, weight] : taps) {
      columns.push_back(from);
      weights.push_back(weight);
    }
    starts.push_back(std::ssize(columns));
  }
  emit.emit({Resample{axis, input.strides[axis]},
             {output, input.sliced(axis, 0, 1).broadcast(output.shape()), emit.constant(starts),
              emit.constant(columns), emit.real_constant(weights)}});
}

void apply(Emitter& emit, const Resampling& resampling, const View& output, const View& input,
           bool is_transposed) {
  if (input.elements() == 0 || output.elements() == 0) return emit.assign(output, 0);
  if (input.rank != output.rank) fail("the shape {} cannot become {}", input.shape(), output.shape());
  View done = input;
  for (std::size_t i = 0; i < resampling.axes.size() && input.rank > 0; ++i) {
    const int axis = input.axis(resampling.axes[i]);
    Place place{i, 0, output.dims[axis], done.dims[axis]};
    if (is_transposed) std::swap(place.length, place.source_length);
    const std::vector<Taps> rows = matrix_of(resampling, place, is_transposed);
    if (place.length == place.source_length && is_identity(rows)) continue;
    Dims shape = done.shape();
    shape[static_cast<std::size_t>(axis)] = output.dims[axis];
    const View next =
        i + 1 == resampling.axes.size()
            ? output
            : emit.scratch(shape, is_float(input.element) ? precision_for(input.element) : input.element);
    multiply_axis(emit, next, done, axis, rows);
    done = next;
  }
  emit.assign(output, done);
}

Taps interpolation_taps(const Interpolation& how, const Place& place) {
  const auto length = static_cast<double>(place.length);
  const auto source_length = static_cast<double>(place.source_length);
  const double scale = how.scales[place.axis];
  double ratio = scale > 0 ? 1 / scale : source_length / length;
  if (how.aligns_corners) ratio = length > 1 ? (source_length - 1) / (length - 1) : 0;
  const auto within = [&](double at) {
    return std::clamp<Index>(convert<Index>(at), 0, place.source_length - 1);
  };
  const double half = how.aligns_centres && !how.aligns_corners ? 0.5 : 0;
  const double centre = static_cast<double>(place.position) + half;
  // In float32, as the frameworks do, since its rounding decides which element is taken.
  if (how.interpolator == Interpolator::Nearest)
    return {{within(static_cast<float>(centre) * static_cast<float>(ratio) +
                    (how.aligns_corners ? 0.5F : 0.0F))}};
  const double source = centre * ratio - half;
  const double t = source - std::floor(source);
  double at = std::floor(source) - (how.interpolator == Interpolator::Cubic ? 1 : 0);
  Taps taps;
  for (const auto& w : weights_of(how.interpolator))
    taps.push_back({within(at++), w[0] + t * (w[1] + t * (w[2] + t * w[3]))});
  return taps;
}

Index wrapped(Index position, Index period) { return (position % period + period) % period; }

}  // namespace

void resample(Emitter& emit, const Resampling& resampling, const View& output, const View& input) {
  apply(emit, resampling, output, input, false);
}

void resample_gradient(Emitter& emit, const Resampling& resampling, const View& of_input,
                       const View& gradient) {
  apply(emit, resampling, of_input, gradient, true);
}

// The cubic is Keys's, with a = -0.75.
const std::vector<std::array<double, 4>>& weights_of(Interpolator interpolator) {
  static const std::array<std::vector<std::array<double, 4>>, 3> kWeights{
      {{{1, 0, 0, 0}},
       {{1, -1, 0, 0}, {0, 1, 0, 0}},
       {{0, -0.75, 1.5, -0.75}, {1, 0, -2.25, 1.25}, {0, 0.75, 1.5, -1.25}, {0, 0, -0.75, 0.75}}}};
  return kWeights.at(static_cast<std::size_t>(interpolator));
}

Resampling interpolating(const Interpolation& interpolation) {
  return {last_axes(interpolation.scales.size()),
          [=](const Place& place) { return interpolation_taps(interpolation, place); }};
}

Resampling averaging(const Pooling& pooling, Index divisor) {
  for (const Window& window : pooling.windows) check(window);
  return {last_axes(pooling.windows.size()), [=](const Place& place) {
            const Window& window = pooling.windows[place.axis];
            const Reach reach(pooling.is_adaptive, window, place.position, place.length, place.source_length);
            const Index start = place.position * window.stride - window.padding;
            Index count = reach.end - reach.begin;
            if (pooling.counts_padding && !pooling.is_adaptive)
              count = std::min(window.size, place.source_length + window.padding - start);
            if (divisor != 0) count = place.axis == 0 ? divisor : 1;
            Taps taps;
            for (Index from = reach.begin; from < reach.end; ++from)
              taps.push_back({from, 1 / static_cast<double>(count)});
            return taps;
          }};
}

Resampling padding_by(Border border, const Dims& before) {
  return {last_axes(before.size()), [=](const Place& place) {
            const Index last = place.source_length - 1;
            const Index from = place.position - std::clamp(before[place.axis], -kMostTaps, kMostTaps);
            if (border == Border::Wrap) return Taps{{wrapped(from, last + 1)}};
            return Taps{{border == Border::Reflect ? last - std::abs(last - std::abs(from))
                                                   : std::clamp<Index>(from, 0, last)}};
          }};
}

Resampling flipping(const Dims& axes) {
  return {axes, [](const Place& place) { return Taps{{place.length - 1 - place.position}}; }};
}

Resampling rolling(const Dims& axes, const Dims& shifts) {
  if (axes.size() != shifts.size()) fail("the op needs a shift for each axis");
  return {axes, [=](const Place& place) {
            return Taps{{wrapped(place.position - shifts[place.axis] % place.length, place.length)}};
          }};
}

}  // namespace graphopt::kernels
