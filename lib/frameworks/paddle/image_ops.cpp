// Paddle's ops over images: convolution, pooling, interpolation and padding.

#include "frameworks/paddle/paddle.hpp"
#include "frameworks/paddle/tiling.hpp"

namespace graphopt::paddle {
namespace {

// Each element of the side that has the filter's first axis meets the rest of the filter once.
double convolution_flops(const OpContext& call) {
  const Type& filter = operand_type(call, {"filter"});
  const Type& image =
      call.op.name.find("transpose") == std::string::npos ? output_type(call) : operand_type(call, {"x"});
  return 2 * element_count(image) * element_count(filter) / axis_size(filter, 0);
}

/// The windows of these sizes, and the padding at both ends, that the attributes give an image.
ConvolutionLayer sliding_over(const Lowering& call, const View& image, const Dims& sizes) {
  const std::string algorithm = call.text("padding_algorithm", "EXPLICIT");
  const Dims paddings = call.integers("paddings");
  const std::size_t per_axis = paddings.size() == 2 * sizes.size() ? 2 : 1;
  if (image.rank != std::ssize(sizes) + 2) fail("the op needs an image of {} axes", sizes.size());
  ConvolutionLayer layer{.groups = call.integer("groups", 1),
                         .is_transposed = call.op.name.find("transpose") != std::string::npos};
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    const auto setting = [](const Dims& numbers, std::size_t at, Index fallback) {
      return at < numbers.size() ? numbers[at] : fallback;
    };
    Window window{sizes[i], setting(call.integers("strides"), i, 1), setting(paddings, per_axis * i, 0),
                  setting(call.integers("dilations"), i, 1)};
    Index after = setting(paddings, per_axis * (i + 1) - 1, 0);
    check(window);
    if (algorithm == "VALID") window.padding = after = 0;
    if (algorithm == "SAME") {
      const Index size = image.dims[2 + i];
      const Index total = std::max<Index>((size - 1) / window.stride * window.stride + window.size - size, 0);
      window = {window.size, window.stride, total / 2, 1};
      after = total - total / 2;
    }
    layer.windows.push_back(window);
    layer.padding_after.push_back(after);
  }
  return layer;
}

Dims spatial_dims(const View& view) { return {view.dims + view.axis(2), view.dims + view.rank}; }

void convolution(Lowering& call) {
  const View input = channels_first(call, call.in(0));
  convolve(call.emit, sliding_over(call, input, spatial_dims(call.in(1))), channels_first(call, call.out()),
           input, call.in(1));
}

void convolution_grad(Lowering& call) {
  const View input = channels_first(call, call.in(0));
  convolution_gradients(call.emit, sliding_over(call, input, spatial_dims(call.in(1))), input, call.in(1),
                        channels_first(call, call.in(2)), channels_first(call, call.out(0)), call.out(1));
}

// Its paddings are top, left, bottom and right.
ConvolutionLayer patches_of(const Lowering& call) {
  const Dims sizes = call.integers("kernel_sizes");
  const Dims strides = call.integers("strides");
  const Dims paddings = call.integers("paddings");
  const Dims dilations = call.integers("dilations");
  if (sizes.size() != 2 || strides.size() != 2 || paddings.size() != 4 || dilations.size() != 2)
    fail("the op needs a window of two axes");
  return {
      {{sizes[0], strides[0], paddings[0], dilations[0]}, {sizes[1], strides[1], paddings[1], dilations[1]}},
      {paddings[2], paddings[3]}};
}

Pooling pooling_of(const Lowering& call) {
  const View image = channels_first(call, call.in(0));
  const Dims sizes = call.attribute("kernel_size") != nullptr
                         ? call.integers("kernel_size")
                         : call.whole_numbers(static_cast<Slot>(call.op.operands.size() - 1));
  const bool is_global = call.flag("global_pooling");
  if (is_global || call.flag("adaptive")) return {std::vector<Window>(spatial_dims(image).size()), true};
  return {sliding_over(call, image, sizes).windows, false, !call.flag("exclusive", true)};
}

void pool(Lowering& call) {
  const View pooled = channels_first(call, call.out());
  const View image = channels_first(call, call.in(0));
  call.text("pooling_type", "max") == "max"
      ? max_pool(call.emit, pooling_of(call), pooled, image, call.out(1))
      : resample(call.emit, averaging(pooling_of(call)), pooled, image);
}

void pool_grad(Lowering& call) {
  const Pooling pooling = pooling_of(call);
  const View gradient = channels_first(call, call.in(2));
  const View of_image = channels_first(call, call.out());
  if (call.text("pooling_type", "max") != "max")
    return resample_gradient(call.emit, averaging(pooling), of_image, gradient);
  View positions = named(call, "mask");
  if (!positions) {
    positions = call.emit.scratch(gradient.shape(), Element::I32);
    max_pool(call.emit, pooling, call.emit.scratch(positions.shape()), channels_first(call, call.in(0)),
             positions);
  }
  max_pool_gradient(call.emit, pooling.windows.size(), of_image, gradient, positions);
}

// A size overrides a scale, and an operand an attribute.
Resampling interpolation_of(const Lowering& call, Interpolator interpolator) {
  const auto is_given = [&](Slot slot) {
    return slot < call.op.operands.size() && call.op.operands[slot] != kNone;
  };
  std::vector<double> scales = is_given(3) ? call.numbers(3) : call.reals("scale");
  if (is_given(2) || scales.empty()) scales = {0};
  scales.resize(spatial_dims(call.in(0)).size(), scales[0]);
  const bool aligns_centres = interpolator == Interpolator::Cubic ||
                              (interpolator == Interpolator::Linear && call.integer("align_mode") == 0);
  return interpolating({interpolator, scales, call.flag("align_corners"), aligns_centres});
}

void add_interpolation(OpTable& ops, const std::string& name, Interpolator interpolator) {
  ops.add(name, {.lower = [=](C c) {
            resample(c.emit, interpolation_of(c, interpolator), channels_first(c, c.out()),
                     channels_first(c, c.in(0)));
          }});
  ops.add(name + "_grad", {.lower = [=](C c) {
            resample_gradient(c.emit, interpolation_of(c, interpolator), channels_first(c, c.out()),
                              channels_first(c, c.in(4)));
          }});
}

GridSample grid_of(const Lowering& call) {
  const std::string border = call.text("padding_mode");
  return {call.in(0), call.in(1),
          call.text("mode") == "nearest" ? Interpolator::Nearest : Interpolator::Linear,
          border == "zeros" ? Border::Zeros : (border == "border" ? Border::Replicate : Border::Reflect),
          call.flag("align_corners")};
}

/// Every other number, from a list with the padding at both ends of each axis.
Dims starts_of(const Dims& paddings) {
  Dims before;
  for (std::size_t i = 0; i + 1 < paddings.size(); i += 2) before.push_back(paddings[i]);
  return before;
}

void pad3d(Lowering& call, bool is_gradient) {
  Dims before = starts_of(call.whole_numbers(is_gradient ? 2 : 1));
  std::ranges::reverse(before);
  const View output = channels_first(call, call.out());
  const View input = channels_first(call, call.in(is_gradient ? 1 : 0));
  const std::string mode = call.text("mode");
  if (mode == "constant") {
    return is_gradient ? unpad(call.emit, output, input, before)
                       : pad_with(call.emit, output, input, before, call.real("pad_value"));
  }
  const Border border =
      mode == "reflect" ? Border::Reflect : (mode == "replicate" ? Border::Replicate : Border::Wrap);
  (is_gradient ? resample_gradient : resample)(call.emit, padding_by(border, before), output, input);
}

/// Copies between an image of many channels, and one with `factor` times the height and the width.
void shuffle_pixels(Lowering& call, const char* factor, bool to_large) {
  const View deep = channels_first(call, to_large ? call.in(0) : call.out());
  const View large = channels_first(call, to_large ? call.out() : call.in(0));
  const Index r = call.integer(factor);
  const Dims shape{large.dim(0), large.dim(1), deep.dim(2), r, deep.dim(3), r};
  const View from_deep =
      deep.reshaped({shape[0], shape[1], r, r, shape[2], shape[4]}).permuted({0, 1, 4, 2, 5, 3});
  to_large ? call.emit.assign(large.reshaped(shape), from_deep)
           : call.emit.assign(from_deep, large.reshaped(shape));
}

void shuffle_channels(Lowering& call, bool is_gradient) {
  const View input = channels_first(call, call.in(0));
  Index groups = call.integer("groups");
  if (is_gradient) groups = in_groups(input, groups).dims[2];
  const View split = in_groups(input, groups).transposed(1, 2);
  call.emit.assign(channels_first(call, call.out()).reshaped(split.shape()), split);
}

// Paddle's kernel writes the image's gradient even if that is left out, and then crashes.
std::vector<ValueId> grid_sample_gradient(GradientCall call) {
  call.wanted[0] = true;
  return call_gradient_op(call);
}

}  // namespace

void add_image_ops(OpTable& ops) {
  ops.add("conv2d depthwise_conv2d",
          {.flops = convolution_flops, .lower = convolution, .tiling = tiling::spelt("input=n... out=n...")});
  ops.add("conv2d_transpose depthwise_conv2d_transpose", {.flops = convolution_flops, .lower = convolution});
  ops.add("conv3d conv3d_transpose", {.flops = convolution_flops, .lower = convolution});
  ops.add(
      "conv2d_grad depthwise_conv2d_grad conv2d_transpose_grad depthwise_conv2d_transpose_grad conv3d_grad "
      "conv3d_transpose_grad",
      {.lower = convolution_grad});
  ops.add(
      "conv2d_transpose_bias depthwise_conv2d_bias depthwise_conv3d_bias conv1d_xpu conv2d_xpu "
      "conv2d_transpose_xpu",
      {.flops = convolution_flops});
  ops.add("unfold", {.lower = [](C c) { unfold_patches(c.emit, c.out(), c.in(0), patches_of(c)); }});
  ops.add("unfold_grad", {.lower = [](C c) { fold_patches(c.emit, c.out(), c.in(1), patches_of(c)); }});

  ops.add("fold", {.lower = [](C c) { fold_patches(c.emit, c.out(), c.in(0), patches_of(c)); }});
  ops.add("fold_grad", {.lower = [](C c) { unfold_patches(c.emit, c.out(), c.in(1), patches_of(c)); }});

  ops.add("pool2d", {.lower = pool, .tiling = tiling::spelt("x=n... out=n...")});
  ops.add("pool3d max_pool2d_with_index", {.lower = pool});
  ops.add("pool2d_grad pool3d_grad max_pool2d_with_index_grad", {.lower = pool_grad});

  add_interpolation(ops, "nearest_interp", Interpolator::Nearest);
  for (const char* name : {"linear_interp", "bilinear_interp", "trilinear_interp"})
    add_interpolation(ops, name, Interpolator::Linear);
  add_interpolation(ops, "bicubic_interp", Interpolator::Cubic);
  ops.add("grid_sample",
          {.lower = [](C c) { sample_grid(c.emit, grid_of(c), c.out()); }, .gradient = grid_sample_gradient});
  ops.add("grid_sample_grad",
          {.lower = [](C c) { grid_gradients(c.emit, grid_of(c), c.in(2), c.out(0), c.out(1)); }});

  ops.add("pad", {.lower = [](C c) {
            pad_with(c.emit, c.out(), c.in(0), starts_of(c.integers("paddings")), c.scalar(1));
          }});
  ops.add("pad_grad",
          {.lower = [](C c) { unpad(c.emit, c.out(), c.in(1), starts_of(c.integers("paddings"))); }});
  ops.add("pad3d", {.lower = [](C c) { pad3d(c, false); }});
  ops.add("pad3d_grad", {.lower = [](C c) { pad3d(c, true); }});
  ops.add("pixel_shuffle", {.lower = [](C c) { shuffle_pixels(c, "upscale_factor", true); }});
  ops.add("pixel_shuffle_grad", {.lower = [](C c) { shuffle_pixels(c, "upscale_factor", false); }});
  ops.add("pixel_unshuffle", {.lower = [](C c) { shuffle_pixels(c, "downscale_factor", false); }});
  ops.add("pixel_unshuffle_grad", {.lower = [](C c) { shuffle_pixels(c, "downscale_factor", true); }});
  ops.add("channel_shuffle", {.lower = [](C c) { shuffle_channels(c, false); }});
  ops.add("channel_shuffle_grad", {.lower = [](C c) { shuffle_channels(c, true); }});
}

}  // namespace graphopt::paddle
