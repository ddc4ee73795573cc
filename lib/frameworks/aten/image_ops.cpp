// ATen ops over images: convolution, pooling and interpolation.

#include "frameworks/aten/aten.hpp"
#include "frameworks/aten/convolution_scratch.hpp"
#include "frameworks/aten/tiling.hpp"

namespace graphopt::aten {
namespace {

/// The windows of an op whose attributes each have one number for all axes, or one for each.
std::vector<Window> windows_of(const Lowering& call, Index axes, bool strides_by_size) {
  std::vector<Window> windows;
  for (std::size_t axis = 0; std::ssize(windows) < axes; ++axis) {
    const auto setting = [&](std::string_view name, Index fallback) {
      const Dims numbers = call.integers(name);
      return numbers.empty() ? fallback : numbers[std::min(axis, numbers.size() - 1)];
    };
    const Index size = setting("kernel_size", 1);
    windows.push_back(
        {size, setting("stride", strides_by_size ? size : 1), setting("padding", 0), setting("dilation", 1)});
  }
  return windows;
}

ConvolutionLayer layer_of(const Lowering& call, Index axes) {
  return {windows_of(call, axes, false), {}, call.integer("groups", 1), call.flag("transposed")};
}

void convolution(Lowering& call) {
  convolve(call.emit, layer_of(call, call.in(1).rank - 2), call.out(), call.in(0), call.in(1));
  if (call.optional(2)) call.emit.assign(call.out(), call.out() + per_channel(call.in(2), call.out()));
}

void convolution_backward(Lowering& call) {
  convolution_gradients(call.emit, layer_of(call, call.in(2).rank - 2), call.in(1), call.in(2), call.in(0),
                        call.out(0), call.out(1));
  if (call.out(2)) call.emit.sum({{per_channel(call.out(2), call.in(0)), call.in(0)}});
}

Pooling pooling_of(const Lowering& call, Index axes) {
  return {windows_of(call, axes, true), call.op.name.find("adaptive") != std::string::npos,
          call.flag("count_include_pad", true)};
}

void add_max_pool(OpTable& ops, const std::string& name, Index axes, bool tiles = false) {
  ops.add(name, {.lower = [=](C c) { max_pool(c.emit, pooling_of(c, axes), c.out(0), c.in(0), c.out(1)); },
                 .tiling = tiles ? tiling::spelt("*.. *.. *..") : nullptr});
  ops.add(
      name + "_backward",
      {.lower =
           [=](C c) { max_pool_gradient(c.emit, static_cast<std::size_t>(axes), c.out(), c.in(0), c.in(2)); },
       .tiling = tiles ? tiling::spelt("*.. *.. *.. *..", {{0}}) : nullptr});
}

using ResamplingRule = std::function<Resampling(const Lowering&)>;

LoweringRule resampled(const ResamplingRule& rule) {
  return [=](Lowering& call) {
    if (is_float(call.out().element)) return resample(call.emit, rule(call), call.out(), call.in(0));
    // A mean of whole numbers is truncated, so one that is whole must not come out a hair too small.
    const View reals = call.emit.scratch(call.result_shape(), Element::F64);
    resample(call.emit, rule(call), reals, call.emit.contiguous(call.in(0), Element::F64));
    call.emit.assign(call.out(), reals * (1 + 1e-12));
  };
}

void add_with_backward(OpTable& ops, const std::string& name, const ResamplingRule& rule) {
  ops.add(name, {.lower = resampled(rule)});
  ops.add(name + "_backward", {.lower = [=](C c) { resample_gradient(c.emit, rule(c), c.out(), c.in(0)); }});
}

ResamplingRule average(Index axes) {
  return [=](const Lowering& call) {
    return averaging(pooling_of(call, axes), call.integer("divisor_override", 0));
  };
}

ResamplingRule upsampling(Interpolator interpolator, bool aligns_centres) {
  return [=](const Lowering& call) {
    std::vector<double> scales = call.reals("scale_factors");
    const auto axes = static_cast<std::size_t>(std::clamp(call.in(0).rank - 2, 1, 3));
    constexpr std::array kNames{"scales_d", "scales_h", "scales_w"};
    while (scales.size() < axes)
      scales.push_back(call.real(axes == 1 ? "scales" : kNames.at(3 - axes + scales.size()), 0));
    // PyTorch ignores a scale where an axis keeps its size, or is doubled by repeating.
    const bool is_gradient = call.op.name.find("_backward") != std::string::npos;
    const bool repeats = interpolator == Interpolator::Nearest && !aligns_centres;
    for (std::size_t i = 0; i < axes && call.result_shape().size() == axes + 2; ++i) {
      Index from = call.in(0).dims[2 + i];
      Index to = call.result_shape()[2 + i];
      if (is_gradient) std::swap(from, to);
      if (repeats ? to == from || to == 2 * from : interpolator == Interpolator::Linear && to == from)
        scales[i] = 0;
    }
    return interpolating({interpolator, scales, call.flag("align_corners"), aligns_centres});
  };
}

GridSample grid_of(const Lowering& call, Slot image) {
  constexpr std::array kInterpolators{Interpolator::Linear, Interpolator::Nearest, Interpolator::Cubic};
  constexpr std::array kBorders{Border::Zeros, Border::Replicate, Border::Reflect};
  const auto mode = [&](std::string_view name) {
    if (call.integer(name) < 0 || call.integer(name) > 2) fail("there is no {} {}", name, call.integer(name));
    return static_cast<std::size_t>(call.integer(name));
  };
  return {call.in(image), call.in(image + 1), kInterpolators.at(mode("interpolation_mode")),
          kBorders.at(mode("padding_mode")), call.flag("align_corners")};
}

}  // namespace

void add_image_ops(OpTable& ops) {
  ops.add("convolution",
          {.scratch = convolution_scratch, .lower = convolution, .tiling = tiling::convolution});
  ops.add("convolution_backward", {.scratch = convolution_backward_scratch,
                                   .lower = convolution_backward,
                                   .tiling = tiling::convolution_backward});
  ops.add("im2col", {.lower = [](C c) { unfold_patches(c.emit, c.out(), c.in(0), layer_of(c, 2)); }});
  ops.add("col2im", {.lower = [](C c) { fold_patches(c.emit, c.out(), c.in(0), layer_of(c, 2)); }});

  ops.add("avg_pool1d adaptive_avg_pool1d", {.lower = resampled(average(1))});
  for (const Index axes : {2, 3}) {
    add_max_pool(ops, fmt::format("max_pool{}d_with_indices", axes), axes, axes == 2);
    add_max_pool(ops, fmt::format("adaptive_max_pool{}d", axes), axes);
    add_with_backward(ops, fmt::format("avg_pool{}d", axes), average(axes));
    add_with_backward(ops, fmt::format("_adaptive_avg_pool{}d", axes), average(axes));
  }

  for (const int axes : {1, 2, 3}) {
    add_with_backward(ops, fmt::format("upsample_nearest{}d", axes),
                      upsampling(Interpolator::Nearest, false));
    add_with_backward(ops, fmt::format("_upsample_nearest_exact{}d", axes),
                      upsampling(Interpolator::Nearest, true));
  }
  for (const char* name : {"upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"})
    add_with_backward(ops, name, upsampling(Interpolator::Linear, true));
  add_with_backward(ops, "upsample_bicubic2d", upsampling(Interpolator::Cubic, true));
  ops.add("upsample_nearest2d.vec", {.lower = resampled(upsampling(Interpolator::Nearest, false))});
  ops.add("upsample_bilinear2d.vec", {.lower = resampled(upsampling(Interpolator::Linear, true))});

  ops.add("grid_sampler_2d grid_sampler_3d",
          {.lower = [](C c) { sample_grid(c.emit, grid_of(c, 0), c.out()); }});
  ops.add("grid_sampler_2d_backward grid_sampler_3d_backward",
          {.lower = [](C c) { grid_gradients(c.emit, grid_of(c, 1), c.in(0), c.out(0), c.out(1)); }});
}

}  // namespace graphopt::aten
