#pragma once

// Layers over the last one, two or three axes of [batch, channels, ...].

#include <array>
#include <functional>

#include "kernels/emitter.hpp"

namespace graphopt::kernels {

/// Throws unless its numbers are positive, and small enough that no product of them overflows.
void check(const Window& window);

struct ConvolutionLayer {
  std::vector<Window> windows;  ///< Their sizes are taken from the filter.
  Dims padding_after;           ///< Empty if it is the same as before.
  Index groups = 1;
  bool is_transposed = false;
};
void convolve(Emitter& emit, const ConvolutionLayer& layer, const View& output, const View& input,
              const View& filter);
void convolution_gradients(Emitter& emit, const ConvolutionLayer& layer, const View& input,
                           const View& filter, const View& gradient, const View& of_input,
                           const View& of_filter);

/// im2col, and col2im, which adds the patches up. They are [..., channels x taps, positions].
void unfold_patches(Emitter& emit, const View& patches, const View& image, const ConvolutionLayer& layer);
void fold_patches(Emitter& emit, const View& image, const View& patches, const ConvolutionLayer& layer);

struct Pooling {
  std::vector<Window> windows;
  bool is_adaptive = false;
  bool counts_padding = false;  ///< Of an average.
};

/// `positions` may be absent.
void max_pool(Emitter& emit, const Pooling& pooling, const View& pooled, const View& image,
              const View& positions);
void max_pool_gradient(Emitter& emit, std::size_t axes, const View& of_image, const View& gradient,
                       const View& positions);

/// A linear map that treats each axis by itself, as a sum of a few taps for each position of the result.
struct Resampling {
  struct Tap {
    Index from = 0;
    double weight = 1;
  };
  struct Place {
    std::size_t axis = 0;  ///< Counted in `axes`.
    Index position = 0;
    Index length = 0;
    Index source_length = 0;
  };
  Dims axes;
  std::function<std::vector<Tap>(const Place&)> taps;
};
void resample(Emitter& emit, const Resampling& resampling, const View& output, const View& input);
void resample_gradient(Emitter& emit, const Resampling& resampling, const View& of_input,
                       const View& gradient);

enum class Border : std::uint8_t { Zeros, Replicate, Reflect, Wrap };
enum class Interpolator : std::uint8_t { Nearest, Linear, Cubic };

/// Each tap's weight, as the coefficients of a polynomial in the distance from the position below.
const std::vector<std::array<double, 4>>& weights_of(Interpolator interpolator);

struct Interpolation {
  Interpolator interpolator = Interpolator::Nearest;
  std::vector<double> scales;  ///< For each axis. 0 leaves it to the sizes.
  bool aligns_corners = false;
  bool aligns_centres = false;
};

Resampling interpolating(const Interpolation& interpolation);

/// With a `divisor`, that replaces the number of elements.
Resampling averaging(const Pooling& pooling, Index divisor = 0);
Resampling padding_by(Border border, const Dims& before);
Resampling flipping(const Dims& axes);
Resampling rolling(const Dims& axes, const Dims& shifts);

/// The grid is [batch, ..., axes], with coordinates from -1 to 1 and the image's last axis first.
struct GridSample {
  View image, grid;
  Interpolator interpolator = Interpolator::Linear;
  Border border = Border::Zeros;
  bool aligns_corners = false;
};
void sample_grid(Emitter& emit, const GridSample& sample, const View& output);
void grid_gradients(Emitter& emit, const GridSample& sample, const View& gradient, const View& of_image,
                    const View& of_grid);

}  // namespace graphopt::kernels
