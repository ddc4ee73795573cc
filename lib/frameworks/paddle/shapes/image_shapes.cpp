// The shapes of convolutions, pools, interpolation and other ops over images.

#include <cmath>

#include "frameworks/paddle/shapes/shapes.hpp"

namespace graphopt::paddle {
namespace {

/// Operand 0, with its channels wherever the attribute `data_format` puts them.
struct Image {
  explicit Image(S c)
      : has_channels_last(c.op.get<std::string>("data_format", "").ends_with('C')),
        batch(c.shape(0).at(0)),
        channels(c.shape(0).at(has_channels_last ? c.shape(0).size() - 1 : 1)),
        sides(without_axis(without_axis(c.shape(0), 0), has_channels_last ? -1 : 0)) {}

  [[nodiscard]] Sizes dims() const {
    return has_channels_last ? joined(joined({batch}, sides), {channels}) : joined({batch, channels}, sides);
  }

  bool has_channels_last;
  Size batch;
  Size channels;
  Sizes sides;
};

/// One axis of a window that slides over an image, as the op's attributes give it.
struct Window {
  Window(S c, const Sizes& kernel, std::size_t axis, const Size& side)
      : stride(c.setting("strides").at(axis)) {
    const auto algorithm = c.op.get<std::string>("padding_algorithm", "EXPLICIT");
    const Sizes dilations = c.setting("dilations");
    reach = (kernel.at(axis) - 1) * (dilations.empty() || algorithm == "SAME" ? 1 : dilations.at(axis)) + 1;
    const Sizes paddings = c.setting("paddings");
    if (algorithm == "SAME") {
      padding = maximum((ceil_divide(side, stride) - 1) * stride + reach - side, 0);
    } else if (algorithm != "VALID") {
      padding = paddings.size() == kernel.size() ? paddings[axis] * 2
                                                 : paddings.at(2 * axis) + paddings.at(2 * axis + 1);
    }
    places = algorithm == "SAME" && !c.flag("ceil_mode")
                 ? ceil_divide(side, stride)
                 : floor_divide(side + padding - reach + (c.flag("ceil_mode") ? stride - 1 : 0), stride) + 1;
  }

  Size stride;
  Size reach = 0;
  Size padding = 0;  ///< At both ends together.
  Size places = 0;
};

void slide(S c, Image& image, const Sizes& kernel) {
  for (std::size_t i = 0; i < image.sides.size(); ++i)
    image.sides[i] = Window(c, kernel, i, image.sides[i]).places;
}

void convolution(S c) {
  Image image(c);
  const Sizes& filter = c.shape(1);
  image.channels = filter.at(0);
  slide(c, image, part_of(filter, 2, filter.size()));
  c.set(image.dims());
}

void transposed_convolution(S c) {
  Image image(c);
  const Sizes& filter = c.shape(1);
  image.channels = filter.at(1) * c.size("groups");
  const Sizes given = c.setting("output_size");
  const Sizes extra = c.setting("output_padding");
  for (std::size_t i = 0; i < image.sides.size(); ++i) {
    const Window window(c, part_of(filter, 2, filter.size()), i, image.sides[i]);
    const Size least = (image.sides[i] - 1) * window.stride - window.padding + window.reach;
    image.sides[i] = given.empty() ? least + (extra.empty() ? 0 : extra.at(i)) : given.at(i);
    if (image.sides[i].is_unknown()) image.sides[i] = least + Size::between(0, window.stride.high() - 1);
  }
  c.set(image.dims());
}

void pool(S c) {
  Image image(c);
  if (const Sizes sides = c.setting("output_size"); !sides.empty()) {
    image.sides = sides;
  } else if (c.flag("global_pooling")) {
    image.sides.assign(image.sides.size(), 1);
  } else if (c.flag("adaptive")) {
    image.sides = c.setting("kernel_size");
  } else {
    slide(c, image, c.setting("kernel_size"));
  }
  for (Slot slot = 0; slot < c.results.size(); ++slot) c.set(slot, image.dims());
}

void unpool(S c) {
  Image image(c);
  const Sizes given = c.setting("output_size");
  image.sides = part_of(given, given.size() - image.sides.size(), given.size());
  c.set(image.dims());
}

// Its paddings are those of the starts, and then those of the ends.
void unfold(S c) {
  const Image image(c);
  const Sizes kernel = c.setting("kernel_sizes");
  const Sizes paddings = c.setting("paddings");
  Size places = 1;
  for (std::size_t i = 0; i < 2; ++i) {
    const Size reach = (kernel.at(i) - 1) * c.setting("dilations").at(i) + 1;
    const Size room = image.sides.at(i) + paddings.at(i) + paddings.at(i + 2) - reach;
    places = places * (floor_divide(room, c.setting("strides").at(i)) + 1);
  }
  c.set({image.batch, image.channels * product(kernel), places});
}

void fold(S c) {
  const Sizes& dims = c.shape(0);
  c.set(joined({dims.at(0), floor_divide(dims.at(1), product(c.setting("kernel_sizes")))},
               c.setting("output_sizes")));
}

// The kernel multiplies in float32.
Size scaled(const Size& side, const Size& scale) {
  if (scale.is_exact() && scale.high() == std::floor(scale.high())) return side * scale;
  const auto round = [](double size) {
    return std::floor(static_cast<double>(static_cast<float>(std::clamp(size, -1e30, 1e30))));
  };
  const Size exact = side * scale;
  return Size::between(round(exact.low()), std::isfinite(exact.high()) ? round(exact.high()) : exact.high());
}

void interpolation(S c) {
  Image image(c);
  const Sizes scales = c.setting(c.has(c.slot("scale_tensor")) ? "scale_tensor" : "scale");
  if (c.has(c.slot("size_tensor")) || c.has(c.slot("out_size"))) {
    image.sides = c.setting(c.has(c.slot("size_tensor")) ? "size_tensor" : "out_size");
  } else if (!scales.empty() && scales[0].high() > 0) {
    for (std::size_t i = 0; i < image.sides.size(); ++i)
      image.sides[i] = scaled(image.sides[i], scales.at(scales.size() == 1 ? 0 : i));
  } else {
    image.sides = part_of({c.size("out_d"), c.size("out_h"), c.size("out_w")}, 3 - image.sides.size(), 3);
  }
  c.set(image.dims());
}

// The amounts start at the last axis.
void pad_image(S c) {
  Image image(c);
  const Sizes amounts = c.setting("paddings");
  for (std::size_t i = 0; i < amounts.size(); ++i) {
    Size& side = image.sides.at(image.sides.size() - 1 - i / 2);
    side = side + amounts[i];
  }
  c.set(image.dims());
}

void shuffle_pixels(S c) {
  Image image(c);
  const bool is_shuffle = c.op.attribute("upscale_factor") != nullptr;
  const bool enlarges = is_shuffle != (c.op.facts.kind == OpKind::Gradient);
  const Size factor = c.size(is_shuffle ? "upscale_factor" : "downscale_factor");
  image.channels =
      enlarges ? floor_divide(image.channels, factor * factor) : image.channels * factor * factor;
  for (Size& side : image.sides) side = enlarges ? side * factor : floor_divide(side, factor);
  c.set(image.dims());
}

void maxout(S c) {
  const Sizes& dims = c.shape(0);
  const std::int64_t axis = c.integer("axis");
  c.set(with_axis(dims, axis, floor_divide(dims[axis_at(axis, dims.size())], c.size("groups"))));
}

void affine_grid(S c) {
  const Sizes given = c.setting("output_shape");
  const Sizes sides = part_of(given, 2, given.size());
  c.set(joined(joined({c.shape(0).at(0)}, sides), {static_cast<double>(sides.size())}));
}

void pool_boxes(S c) {
  const Sizes channels = c.setting("output_channels");
  for (Slot slot = 0; slot < c.results.size(); ++slot)
    c.set(slot, {c.shape(1).at(0), channels.empty() ? c.shape(0).at(1) : channels[0], c.size("pooled_height"),
                 c.size("pooled_width")});
}

void yolo_loss(S c) {
  const Sizes& dims = c.shape(0);
  c.set({dims.at(0)});
  c.set(1, with_axis(dims, 1, static_cast<double>(c.setting("anchor_mask").size())));
  c.set(2, part_of(c.shape(1), 0, 2));
}

}  // namespace

void add_image_shapes(OpTable& ops) {
  add_shapes(ops, "conv2d depthwise_conv2d conv3d depthwise_conv2d_bias depthwise_conv3d_bias", convolution);
  add_shapes(ops, "conv2d_transpose depthwise_conv2d_transpose conv3d_transpose", transposed_convolution);
  add_shapes(ops, "deformable_conv", spelt("x=n___ offset=__hw filter=k___ -> out=nkhw"));
  add_shapes(ops,
             "pool2d pool3d lp_pool2d max_pool2d_v2 max_pool2d_with_index max_pool3d_with_index "
             "fractional_max_pool2d fractional_max_pool3d",
             pool);
  add_shapes(ops, "unpool unpool3d", unpool);
  add_shapes(ops, "unfold", unfold);
  add_shapes(ops, "fold", fold);
  add_shapes(ops,
             "nearest_interp linear_interp bilinear_interp bicubic_interp trilinear_interp interp_antialias",
             interpolation);
  add_shapes(ops, "pad3d", pad_image);
  add_shapes(ops, "pixel_shuffle pixel_shuffle_grad pixel_unshuffle pixel_unshuffle_grad", shuffle_pixels);
  add_shapes(ops, "maxout", maxout);
  add_shapes(ops, "grid_sample", [](S c) {
    c.set(joined(part_of(c.shape(0), 0, 2), part_of(c.shape(1), 1, c.shape(1).size() - 1)));
  });
  add_shapes(ops, "affine_grid", affine_grid);
  add_shapes(ops, "roi_align roi_pool psroi_pool", pool_boxes);
  add_shapes(ops, "yolo_loss", yolo_loss);
}

}  // namespace graphopt::paddle
