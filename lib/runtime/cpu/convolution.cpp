// Convolution by im2col and matrix products, a cache-sized tile at a time.

#include <algorithm>

#include "runtime/cpu/kernels.hpp"

namespace graphopt::runtime::cpu {
namespace {

using kernels::Convolution;
using kernels::Gemm;

/// Whole images if they are small, and otherwise some rows of one. Its columns are those output pixels.
struct Tile {
  Index image;
  Index images;
  Index row;
  Index rows;
};

struct RowMajor {
  float* data;
  Index stride;
  bool is_transposed = false;
};

RowMajor transposed(RowMajor matrix) { return {matrix.data, matrix.stride, true}; }

class Convolver {
 public:
  Convolver(const Convolution& settings, const std::vector<View>& views)
      : settings_(settings), image_(views[0]), filter_(views[1]), features_(views[2]) {
    constexpr Index kFloatsPerTile = 160'000;
    const Index columns = std::clamp<Index>(kFloatsPerTile / patch_, 384, 2048);
    const Index count = image_.dims[0];
    const bool is_small = 2 * pixels_ <= columns && !(is_pointwise() && pixels_ >= 128);
    const Index tiles = is_small ? 2 * divide_up(count, 2 * (columns / pixels_)) : count;
    images_per_tile_ = divide_up(count, tiles);
    rows_per_tile_ = divide_up(features_.dims[2], std::max<Index>(1, pixels_ / columns));
  }

  [[nodiscard]] std::size_t workspace_floats() const {
    return static_cast<std::size_t>((patch_ + outputs_) * images_per_tile_ * rows_per_tile_ * width_);
  }

  void run() const {
    if (settings_.finds == Convolution::Finds::Filter) {
      // Tasks own different input channels, so none adds to another's sums.
      const Index part = std::max(divide_up(channels_, patch_ >= 2048 ? 4 : 2), Index{1});
      const Index parts = divide_up(channels_, part);
      return for_each_task(settings_.groups * parts, [&](Index task) {
        filter_gradient(task / parts, task % parts * part, std::min(part, channels_ - task % parts * part));
      });
    }
    for_each_task(settings_.groups * divide_up(image_.dims[0], images_per_tile_), [&](Index task) {
      const Index group = task % settings_.groups;
      for_each_tile(task / settings_.groups * images_per_tile_, [&](const Tile& tile) {
        settings_.finds == Convolution::Finds::Features ? forward(group, tile) : input_gradient(group, tile);
      });
    });
  }

 private:
  [[nodiscard]] bool is_pointwise() const {
    return taps_ == 1 && settings_.rows.stride == 1 && settings_.columns.stride == 1 &&
           settings_.rows.padding == 0 && settings_.columns.padding == 0;
  }
  [[nodiscard]] Index columns_of(const Tile& tile) const { return tile.images * tile.rows * width_; }

  template <typename Visit>
  void for_each_tile(Index image, const Visit& visit) const {
    for (Index row = 0; row < features_.dims[2]; row += rows_per_tile_)
      visit(Tile{image, std::min(images_per_tile_, image_.dims[0] - image), row,
                 std::min(rows_per_tile_, features_.dims[2] - row)});
  }

  /// Room for the features of a tile, and after it for the patches.
  [[nodiscard]] float* workspace() const {
    thread_local std::vector<float> floats;
    if (floats.size() < workspace_floats()) floats.resize(workspace_floats());
    return floats.data();
  }

  // One image's features, and its patches under a 1 by 1 filter, are matrices as they stand.
  [[nodiscard]] RowMajor features_of(Index group, const Tile& tile) const {
    if (tile.images > 1) return {workspace(), columns_of(tile)};
    return {plane_of(features_, tile.image, group * outputs_) + tile.row * width_, pixels_};
  }
  [[nodiscard]] bool needs_unfolding(const Tile& tile) const { return tile.images > 1 || !is_pointwise(); }
  [[nodiscard]] RowMajor patches_of(Index channel, const Tile& tile) const {
    if (needs_unfolding(tile)) return {workspace() + outputs_ * columns_of(tile), columns_of(tile)};
    return {plane_of(image_, tile.image, channel) + tile.row * width_, pixels_};
  }

  void move_features(Index group, const Tile& tile, RowMajor matrix, bool to_matrix) const {
    for (Index i = 0; tile.images > 1 && i < tile.images; ++i) {
      for (Index output = 0; output < outputs_; ++output) {
        float* own = plane_of(features_, tile.image + i, group * outputs_ + output);
        float* part = matrix.data + output * matrix.stride + i * pixels_;
        std::copy_n(to_matrix ? own : part, pixels_, to_matrix ? part : own);
      }
    }
  }

  /// im2col if `unfolds`, which copies the image into `patches`. Otherwise col2im, which adds them to it.
  GRAPHOPT_VECTORIZED void move_patches(Index first_channel, Index channels, const Tile& tile,
                                        RowMajor patches, bool unfolds) const {
    const kernels::Window& down = settings_.rows;
    const kernels::Window& across = settings_.columns;
    const Index height = image_.dims[2];
    const Index image_width = image_.dims[3];
    const Index step = across.stride;
    for (Index line = 0; line < channels * taps_; ++line) {
      float* to = patches.data + line * patches.stride;
      const Index y_shift = line % taps_ / across.size * down.dilation - down.padding;
      const Index x_shift = line % across.size * across.dilation - across.padding;
      const auto [begin, end] = positions_inside(x_shift, step, image_width, width_);
      if (unfolds) std::fill_n(to, columns_of(tile), 0.0F);
      for (Index i = 0; i < tile.images; ++i) {
        float* pixels = plane_of(image_, tile.image + i, first_channel + line / taps_);
        for (Index row = tile.row; row < tile.row + tile.rows; ++row, to += width_) {
          const Index y = row * down.stride + y_shift;
          if (y >= 0 && y < height && begin < end)
            move_row(to + begin, pixels + y * image_width + x_shift + begin * step, end - begin, step,
                     unfolds);
        }
      }
    }
  }

  static void move_row(float* __restrict patch, float* __restrict pixels, Index count, Index step,
                       bool unfolds) {
    if (unfolds && step == 1) {
      for (Index x = 0; x < count; ++x) patch[x] = pixels[x];
    } else if (unfolds) {
      for (Index x = 0; x < count; ++x) patch[x] = pixels[x * step];
    } else if (step == 1) {
      for (Index x = 0; x < count; ++x) pixels[x] += patch[x];
    } else {
      for (Index x = 0; x < count; ++x) pixels[x * step] += patch[x];
    }
  }

  /// c = a b + beta c.
  static void product(RowMajor c, RowMajor a, RowMajor b, Index m, Index n, Index k, float beta) {
    const auto matrix = [](RowMajor x) { return Gemm::Matrix{x.is_transposed, static_cast<int>(x.stride)}; };
    multiply({static_cast<int>(n), static_cast<int>(m), static_cast<int>(k), 1, matrix(c), matrix(b),
              matrix(a), 1, beta},
             c.data, b.data, a.data);
  }

  [[nodiscard]] RowMajor filter_of(Index group) const {
    return {floats_of(filter_) + group * outputs_ * patch_, patch_};
  }

  void forward(Index group, const Tile& tile) const {
    const RowMajor patches = patches_of(group * channels_, tile);
    const RowMajor features = features_of(group, tile);
    if (needs_unfolding(tile)) move_patches(group * channels_, channels_, tile, patches, true);
    product(features, filter_of(group), patches, outputs_, columns_of(tile), patch_, 0);
    move_features(group, tile, features, false);
  }

  void input_gradient(Index group, const Tile& tile) const {
    const RowMajor patches = patches_of(group * channels_, tile);
    const RowMajor features = features_of(group, tile);
    move_features(group, tile, features, true);
    product(patches, transposed(filter_of(group)), features, patch_, columns_of(tile), outputs_, 0);
    if (!needs_unfolding(tile)) return;
    for (Index i = 0; tile.row == 0 && i < tile.images; ++i)
      std::fill_n(plane_of(image_, tile.image + i, group * channels_),
                  channels_ * image_.dims[2] * image_.dims[3], 0.0F);
    move_patches(group * channels_, channels_, tile, patches, false);
  }

  void filter_gradient(Index group, Index channel, Index channels) const {
    const RowMajor part{filter_of(group).data + channel * taps_, patch_};
    for (Index image = 0; image < image_.dims[0]; image += images_per_tile_) {
      for_each_tile(image, [&](const Tile& tile) {
        const RowMajor patches = patches_of(group * channels_ + channel, tile);
        const RowMajor features = features_of(group, tile);
        move_features(group, tile, features, true);
        if (needs_unfolding(tile)) move_patches(group * channels_ + channel, channels, tile, patches, true);
        product(part, features, transposed(patches), outputs_, channels * taps_, columns_of(tile),
                tile.image + tile.row == 0 ? 0 : 1);
      });
    }
  }

  const Convolution& settings_;
  const View& image_;
  const View& filter_;
  const View& features_;
  Index channels_ = filter_.dims[1];  ///< Of one group, as are the outputs.
  Index outputs_ = filter_.dims[0] / settings_.groups;
  Index taps_ = filter_.dims[2] * filter_.dims[3];
  Index patch_ = channels_ * taps_;  ///< The inputs that one output pixel reads.
  Index width_ = features_.dims[3];  ///< Of the features, as are the pixels.
  Index pixels_ = features_.dims[2] * width_;
  Index images_per_tile_ = 1;
  Index rows_per_tile_ = 1;
};

}  // namespace

void run(const Convolution& convolution, const std::vector<View>& views) {
  is_depthwise(convolution, views) ? run_depthwise(convolution, views) : Convolver(convolution, views).run();
}

std::size_t workspace_for(const Convolution& convolution, const std::vector<View>& views) {
  if (is_depthwise(convolution, views)) return workspace_for_depthwise(convolution, views);
  return sizeof(float) * Convolver(convolution, views).workspace_floats();
}

}  // namespace graphopt::runtime::cpu
