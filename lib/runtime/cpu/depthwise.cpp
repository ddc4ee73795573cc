// Convolution in which each channel has a filter of its own, and so no matrix product to gain by.
//
// A few images of one channel are laid out as a long vector, with their padding written out and with a plane
// for each phase of the stride. A tap is then one fixed shift along that vector, and every loop vectorises.

#include <algorithm>
#include <array>

#include "runtime/cpu/kernels.hpp"

namespace graphopt::runtime::cpu {
namespace {

using kernels::Convolution;
using kernels::Window;

constexpr Index kLanes = 32;
using Lanes = std::array<float, kLanes>;

/// A tap's weight, and where in the workspace it reads for the first result.
struct Term {
  float weight;
  const float* from;
};

void weighted_sums(float* to, const std::vector<Term>& terms, Index count) {
  for (Index i = 0; i < count; i += kLanes) {
    Lanes sums{};
    for (const auto& [weight, from] : terms) {
      for (Index lane = 0; lane < kLanes; ++lane) sums[lane] += weight * from[i + lane];
    }
    std::ranges::copy(sums, to + i);
  }
}

double dot_product(const float* a, const float* b, Index count) {
  Lanes sums{};
  for (Index i = 0; i < count; i += kLanes) {
    for (Index lane = 0; lane < kLanes; ++lane) sums[lane] += a[i + lane] * b[i + lane];
  }
  double total = 0;
  for (const float sum : sums) total += sum;
  return total;
}

class DepthwiseConvolver {
 public:
  DepthwiseConvolver(const Convolution& settings, const std::vector<View>& views)
      : settings_(settings), image_(views[0]), filter_(views[1]), features_(views[2]) {}

  [[nodiscard]] std::size_t workspace_floats() const {
    return static_cast<std::size_t>((phases_ + 1) * room_ + margin_);
  }

  GRAPHOPT_VECTORIZED void run_channel(Index channel) const {
    thread_local std::vector<float> workspace;
    workspace.assign(workspace_floats(), 0);
    float* features = workspace.data() + margin_;
    float* planes = features + room_;
    float* weights = floats_of(filter_) + channel * taps_;
    std::vector<double> totals(static_cast<std::size_t>(taps_));
    for (Index first = 0; first < image_.dims[0]; first += images_) {
      const Index images = std::min(images_, image_.dims[0] - first);
      const Index count = images * height_ * width_;
      if (settings_.finds != Convolution::Finds::Image) move_image(first, images, channel, planes, true);
      if (settings_.finds != Convolution::Finds::Features) {
        std::fill(features + count, planes, 0.0F);
        move_features(first, images, channel, features, true);
      }
      if (settings_.finds == Convolution::Finds::Features) {
        std::vector<Term> terms;
        for (Index tap = 0; tap < taps_; ++tap)
          terms.push_back({weights[tap], planes + phase_of(tap) * room_ + shift_of(tap)});
        weighted_sums(features, terms, count);
        move_features(first, images, channel, features, false);
      } else if (settings_.finds == Convolution::Finds::Image) {
        spread(planes, features, weights, count);
        move_image(first, images, channel, planes, false);
      } else {
        for (Index tap = 0; tap < taps_; ++tap)
          totals[static_cast<std::size_t>(tap)] +=
              dot_product(features, planes + phase_of(tap) * room_ + shift_of(tap), count);
      }
    }
    if (settings_.finds == Convolution::Finds::Filter) std::ranges::copy(totals, weights);
  }

 private:
  static Index overhang(const Window& window) { return (window.size - 1) * window.dilation / window.stride; }

  [[nodiscard]] Index phase_of(Index tap) const {
    return tap / across_.size * down_.dilation % down_.stride * across_.stride +
           tap % across_.size * across_.dilation % across_.stride;
  }
  [[nodiscard]] Index shift_of(Index tap) const {
    return tap / across_.size * down_.dilation / down_.stride * width_ +
           tap % across_.size * across_.dilation / across_.stride;
  }

  /// The image's gradient, a phase at a time.
  void spread(float* planes, const float* features, const float* weights, Index count) const {
    for (Index phase = 0; phase < phases_; ++phase) {
      std::vector<Term> terms;
      for (Index tap = 0; tap < taps_; ++tap) {
        if (phase_of(tap) == phase) terms.push_back({weights[tap], features - shift_of(tap)});
      }
      weighted_sums(planes + phase * room_, terms, count);
    }
  }

  void move_features(Index first, Index images, Index channel, float* vector, bool to_vector) const {
    for (Index i = 0; i < images; ++i) {
      float* own = plane_of(features_, first + i, channel);
      for (Index y = 0; y < features_.dims[2]; ++y, own += features_.dims[3])
        move_line(vector + (i * height_ + y) * width_, own, features_.dims[3], 1, to_vector);
    }
  }

  void move_image(Index first, Index images, Index channel, float* planes, bool to_planes) const {
    for (Index i = 0; i < images; ++i) {
      float* own = plane_of(image_, first + i, channel);
      if (!to_planes) std::fill_n(own, image_.dims[2] * image_.dims[3], 0.0F);
      for (Index phase = 0; phase < phases_; ++phase) {
        const Index top = phase / across_.stride - down_.padding;
        const Index left = phase % across_.stride - across_.padding;
        const auto [begin, end] = positions_inside(left, across_.stride, image_.dims[3], width_);
        const auto [first_row, last_row] = positions_inside(top, down_.stride, image_.dims[2], height_);
        for (Index y = first_row; y < last_row && begin < end; ++y) {
          move_line(planes + phase * room_ + (i * height_ + y) * width_ + begin,
                    own + (top + y * down_.stride) * image_.dims[3] + left + begin * across_.stride,
                    end - begin, across_.stride, to_planes);
        }
      }
    }
  }

  static void move_line(float* __restrict dense, float* __restrict pixels, Index count, Index step,
                        bool to_dense) {
    if (step == 1) {
      std::copy_n(to_dense ? pixels : dense, count, to_dense ? dense : pixels);
    } else if (to_dense) {
      for (Index x = 0; x < count; ++x) dense[x] = pixels[x * step];
    } else {
      for (Index x = 0; x < count; ++x) pixels[x * step] = dense[x];
    }
  }

  const Convolution& settings_;
  const View& image_;
  const View& filter_;
  const View& features_;
  const Window& down_ = settings_.rows;
  const Window& across_ = settings_.columns;
  Index taps_ = down_.size * across_.size;
  Index phases_ = down_.stride * across_.stride;
  Index height_ = features_.dims[2] + overhang(down_);  ///< Of one image in a plane, as is the width.
  Index width_ = features_.dims[3] + overhang(across_);
  Index images_ = std::clamp<Index>(2048 / (height_ * width_), 1, image_.dims[0]);
  Index margin_ = shift_of(taps_ - 1) + kLanes;  ///< How far a loop may reach beyond a vector.
  Index room_ = images_ * height_ * width_ + margin_;
};

}  // namespace

bool is_depthwise(const Convolution& convolution, const std::vector<View>& views) {
  return views[1].dims[1] == 1 && views[1].dims[0] == convolution.groups &&
         convolution.rows.stride * convolution.columns.stride <= 16;
}

void run_depthwise(const Convolution& convolution, const std::vector<View>& views) {
  const DepthwiseConvolver convolver(convolution, views);
  for_each_task(convolution.groups, [&](Index channel) { convolver.run_channel(channel); });
}

std::size_t workspace_for_depthwise(const Convolution& convolution, const std::vector<View>& views) {
  return sizeof(float) * DepthwiseConvolver(convolution, views).workspace_floats();
}

}  // namespace graphopt::runtime::cpu
