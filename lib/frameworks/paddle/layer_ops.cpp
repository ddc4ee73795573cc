// Paddle's layers and their gradients: products, convolutions, pooling, norms, losses and dropout.

#include <limits>

#include "frameworks/paddle/paddle.hpp"
#include "frameworks/paddle/tiling.hpp"

namespace graphopt::paddle {
namespace {

View as_factor(const Lowering& call, const View& view, std::string_view transposed) {
  require(view.rank >= 2, "a product with a vector");
  return call.flag(transposed) ? view.transposed() : view;
}

/// A stack of matrices times one matrix is one product.
View as_rows(Emitter& emit, const View& view) {
  return emit.reshape(view, {view.dim(-1) == 0 ? 0 : view.elements() / view.dim(-1), view.dim(-1)});
}

void product_of(Emitter& emit, const View& output, const View& a, const View& b) {
  b.rank == 2 && output.is_contiguous() ? matmul(emit, as_rows(emit, output), as_rows(emit, a), b)
                                        : matmul(emit, output, a, b);
}

Integers last_two(const Integers& dims) {
  return dims.size() < 2 ? Integers{} : Integers(dims.end() - 2, dims.end());
}

Integers matmul_shape(const OpContext& call) {
  const Integers x = call.dims(0);
  const Integers y = call.dims(1);
  if (x.size() < 2 || y.size() < 2) return {};
  Integers dims = broadcast_dims({x.begin(), x.end() - 2}, {y.begin(), y.end() - 2});
  dims.push_back(last_two(x)[call.op.get("transpose_x", false) ? 1 : 0]);
  dims.push_back(last_two(y)[call.op.get("transpose_y", false) ? 0 : 1]);
  return dims;
}

double product_flops(const OpContext& call) {
  const Type& left = operand_type(call, {"x", "input"});
  const bool transposed =
      (call.op.get("transpose_x", false) || call.op.get("trans_x", false)) && left.dims.size() > 1;
  return 2 * element_count(output_type(call)) * axis_size(left, left.dims.size() - (transposed ? 2 : 1));
}

void lower_matmul(Lowering& call) {
  product_of(call.emit, call.out(), as_factor(call, call.in(0), "transpose_x"),
             as_factor(call, call.in(1), "transpose_y"));
}

void matmul_grad(Lowering& call) {
  const View x = as_factor(call, call.in(0), "transpose_x");
  const View y = as_factor(call, call.in(1), "transpose_y");
  const View gradient = call.in(2);
  const auto store = [&](const View& result, const View& a, const View& b) {
    Dims shape = gradient.shape();
    shape.resize(static_cast<std::size_t>(gradient.axis(-2)));
    shape.insert(shape.end(), {result.dim(-2), result.dim(-1)});
    if (shape == result.shape()) return product_of(call.emit, result, a, b);
    if (result.rank == 2 && a.rank == gradient.rank && b.rank == gradient.rank)
      return matmul(call.emit, result, as_rows(call.emit, a.transposed()).transposed(),
                    as_rows(call.emit, b));
    const View each = call.emit.scratch(shape);
    matmul(call.emit, each, a, b);
    call.emit.sum({{result, each}});
  };
  if (call.out(0)) store(as_factor(call, call.out(0), "transpose_x"), gradient, y.transposed());
  if (call.out(1)) store(as_factor(call, call.out(1), "transpose_y"), x.transposed(), gradient);
}

constexpr Index kLargestWindow = 1 << 24;  ///< Also of a stride or an image, so that no product overflows.

std::size_t first_spatial_axis(const Op& op) {
  return op.get<std::string>("data_format", "") == "NHWC" ? 1 : 2;
}

/// The shape after a window of size `kernel` has slid over operand 0.
Integers window_shape(const OpContext& call, const Integers& kernel, bool is_transposed = false) {
  const Op& op = call.op;
  const auto setting = [&](std::string_view name, std::size_t at, std::int64_t least) {
    const Integers values = op.get(name, Integers());
    return at < values.size() ? std::clamp(values[at], least, kLargestWindow) : least;
  };
  Integers dims = call.dims(0);
  if (dims.size() != 4 || kernel.size() != 2) return {};
  const auto algorithm = op.get<std::string>("padding_algorithm", "EXPLICIT");
  const bool pads_each_side = op.get<Integers>("paddings", {}).size() == 4;
  for (std::size_t i = 0; i < 2; ++i) {
    std::int64_t& size = dims[first_spatial_axis(op) + i];
    if (size < 0 || size > kLargestWindow) return {};
    const std::int64_t stride = setting("strides", i, 1);
    const std::int64_t reach =
        setting("dilations", i, 1) * (std::clamp<std::int64_t>(kernel[i], 1, kLargestWindow) - 1) + 1;
    const std::int64_t padding = algorithm == "VALID"
                                     ? 0
                                     : setting("paddings", pads_each_side ? 2 * i : i, 0) +
                                           setting("paddings", pads_each_side ? 2 * i + 1 : i, 0);
    if (algorithm == "SAME") {
      size = is_transposed ? size * stride : (size + stride - 1) / stride;
    } else if (is_transposed) {
      size = (size - 1) * stride - padding + reach + setting("output_padding", i, 0);
    } else {
      size = (size + padding - reach + (op.get("ceil_mode", false) ? stride - 1 : 0)) / stride + 1;
    }
  }
  return dims;
}

Integers transposed_convolution_shape(const OpContext& call) {
  return constant_integers(call, 2).empty() ? window_shape(call, last_two(call.dims(1)), true) : Integers{};
}

Integers pool_shape(const OpContext& call) {
  return call.op.get("adaptive", false) ? Integers{} : window_shape(call, constant_integers(call, 1));
}

Integers interpolation_shape(const OpContext& call) {
  Integers dims = call.dims(0);
  const AttributeList scales = call.op.get("scale", AttributeList());
  if (dims.size() != 4 || scales.size() != 2 || std::ranges::count(call.op.operands, kNone) != 3) return {};
  for (std::size_t i = 0; i < 2; ++i) {
    std::int64_t& size = dims[first_spatial_axis(call.op) + i];
    const double scale = scales[i].real().value_or(0);
    if (size < 0 || size > kLargestWindow || !(scale > 0) || scale > kLargestWindow) return {};
    size = static_cast<std::int64_t>(static_cast<double>(size) * scale);
  }
  return dims;
}

// Each element of the side that has the filter's first axis meets the rest of the filter once.
double convolution_flops(const OpContext& call) {
  const Type& filter = operand_type(call, {"filter"});
  const Type& image =
      call.op.name.find("transpose") == std::string::npos ? output_type(call) : operand_type(call, {"x"});
  return 2 * element_count(image) * element_count(filter) / axis_size(filter, 0);
}

Window window_of(const Lowering& call, std::size_t axis, Index size) {
  require(call.text("data_format", "NCHW") == "NCHW", "a data format other than NCHW");
  require(call.text("padding_algorithm", "EXPLICIT") == "EXPLICIT" && call.integers("paddings").size() == 2,
          "padding that is not one number for each axis");
  const auto of_axis = [&](std::string_view name) {
    return axis < call.integers(name).size() ? call.integers(name)[axis] : 1;
  };
  return {size, of_axis("strides"), of_axis("paddings"), of_axis("dilations")};
}

Convolution convolution_of(const Lowering& call, Convolution::Finds finds) {
  return {finds, window_of(call, 0, 1), window_of(call, 1, 1), call.integer("groups", 1)};
}

void conv2d(Lowering& call) {
  convolve(call.emit, convolution_of(call, Convolution::Finds::Features), call.in(0), call.in(1), call.out());
}

void conv2d_grad(Lowering& call) {
  if (call.out(0))
    convolve(call.emit, convolution_of(call, Convolution::Finds::Image), call.out(0), call.in(1), call.in(2));
  if (call.out(1))
    convolve(call.emit, convolution_of(call, Convolution::Finds::Filter), call.in(0), call.out(1),
             call.in(2));
}

Pool pool_of(const Lowering& call, Slot sizes, const View& image) {
  if (call.numbers(sizes).size() != 2) fail("it needs two kernel sizes");
  const auto window = [&](std::size_t axis) {
    return window_of(call, axis, convert<Index>(call.numbers(sizes)[axis]));
  };
  Pool pool{call.text("pooling_type") == "max" ? Pool::Kind::Maximum : Pool::Kind::Average, window(0),
            window(1), call.flag("adaptive")};
  pool.counts_padding = !call.flag("exclusive", true) && !pool.is_adaptive;
  if (call.flag("global_pooling"))
    std::tie(pool.rows, pool.columns) = std::pair(Window{image.dim(2)}, Window{image.dim(3)});
  return pool;
}

void pool2d_grad(Lowering& call) {
  Pool settings = pool_of(call, 3, call.in(0));
  if (settings.kind == Pool::Kind::Average) {
    settings.kind = Pool::Kind::AverageGradient;
    return pool(call.emit, settings, call.in(2), call.out());
  }
  const View positions = call.emit.scratch(call.in(2).shape(), Element::I32);
  pool(call.emit, settings, call.emit.scratch(positions.shape()), call.in(0), positions);
  max_pool_gradient(call.emit, call.out(), call.in(2), positions);
}

bool is_stored_norm(const Lowering& call) {
  require(call.text("data_format", "NCHW") == "NCHW", "a data format other than NCHW");
  return uses_stored_statistics(call.op);
}

// The kernels of these norms compute the gradients of both scale and bias, or of neither.
std::vector<ValueId> scale_and_bias_gradient(GradientCall call) {
  const Slot scale = framework().ops.at(call.op.name).signature->operand("scale");
  const bool has_both = call.op.operands[scale] != kNone && call.op.operands[scale + 1] != kNone;
  call.wanted[scale] = call.wanted[scale + 1] = has_both && (call.wanted[scale] || call.wanted[scale + 1]);
  return call_gradient_op(call);
}

void batch_norm(Lowering& call) {
  const View x = call.in(0);
  const bool is_stored = is_stored_norm(call);
  const Norm norm = per_channel({x, call.optional(3), call.optional(4), is_stored ? call.in(1) : call.out(3),
                                 is_stored ? call.inverse_deviation(call.in(2), "epsilon") : call.out(4)});
  if (!is_stored) {
    const View variance = measure_norm(call.emit, norm, call.real("epsilon")).reshaped({x.dim(1)});
    const double keep = call.real("momentum");
    call.emit.assign({{call.in(1), call.in(1) * keep + call.out(3) * (1 - keep)},
                      {call.in(2), call.in(2) * keep + variance * (1 - keep)}});
  }
  normalize(call.emit, call.out(), norm);
  call.set(1, call.in(1));
  call.set(2, call.in(2));
}

void batch_norm_grad(Lowering& call) {
  const View x = call.in(0);
  const bool is_stored = is_stored_norm(call);
  const View inverse_deviation = is_stored ? call.inverse_deviation(call.in(4), "epsilon") : call.in(6);
  const Norm norm = per_channel({x, call.optional(1), {}, call.in(is_stored ? 3 : 5), inverse_deviation});
  norm_gradient(call.emit, norm, call.in(8),
                {call.out(0), per_channel(call.out(1), x), per_channel(call.out(2), x)}, !is_stored);
}

/// A layer norm's tensor as a matrix, with a row for each mean.
View as_norm_rows(const Lowering& call, const View& view) {
  if (!view) return view;
  const Dims shape = view.shape();
  const auto split = shape.begin() + view.axis(call.integer("begin_norm_axis"));
  return view.reshaped({product({shape.begin(), split}), product({split, shape.end()})});
}

View as_column(const View& view) { return view.reshaped({view.elements(), 1}); }

void layer_norm(Lowering& call) {
  const View mean = as_column(call.out(1));
  const Norm norm{as_norm_rows(call, call.in(0)), call.optional(1), call.optional(2), mean,
                  call.emit.scratch(mean.shape())};
  call.emit.assign(as_column(call.out(2)), measure_norm(call.emit, norm, call.real("epsilon")));
  normalize(call.emit, as_norm_rows(call, call.out()), norm);
}

void layer_norm_grad(Lowering& call) {
  const View inverse_deviation = call.inverse_deviation(as_column(call.in(4)), "epsilon");
  const View rows = as_norm_rows(call, call.in(0));
  const Norm norm{rows, call.optional(1), {}, as_column(call.in(3)), inverse_deviation};
  norm_gradient(call.emit, norm, as_norm_rows(call, call.in(5)),
                {as_norm_rows(call, call.out(0)), call.out(1), call.out(2)});
}

/// For each row its class, with 0 for one that is ignored, and whether it counts.
std::pair<View, View> read_labels(Lowering& call, const View& labels, const View& scores) {
  require(!call.flag("soft_label") && call.flag("use_softmax", true),
          "soft labels, or a loss without softmax");
  const Dims shape = reduced_shape(scores, {call.integer("axis")});
  const View classes = call.emit.scratch(shape, Element::I64);
  const View counts = call.emit.scratch(shape, Element::Bool);
  const Formula is_ignored = equal(labels.reshaped(shape), call.real("ignore_index"));
  call.emit.assign({{classes, choose(is_ignored, 0, labels.reshaped(shape))}, {counts, 1 - is_ignored}});
  return {classes, counts};
}

void cross_entropy(Lowering& call) {
  const Index axis = call.integer("axis");
  const auto [classes, counts] = read_labels(call, call.in(1), call.in(0));
  const View picked = call.emit.scratch(classes.shape(), call.in(0).element);
  take_along(call.emit, picked, call.in(0), axis, classes);
  const LogSumExp log_sum = log_sum_exp(call.emit, call.in(0), axis);
  call.emit.assign(call.out(1), choose(counts, log_sum.subtract_from(picked) * -1, 0));
  call.emit.assign(call.out_in_place(0), exp_of(log_sum.subtract_from(call.in(0))));
}

void cross_entropy_grad(Lowering& call) {
  const auto [classes, counts] = read_labels(call, call.in(0), call.in(1));
  const View slopes =
      call.emit.computed(choose(counts, call.in(2) * -1, 0), classes.shape(), call.in(1).element);
  call.emit.assign(call.out_in_place(), call.in(1) * slopes * -1);
  call.emit.scatter(call.out(), call.integer("axis"), classes, slopes, true);
}

/// What dropout multiplies the elements that it keeps by.
double dropout_scale(const Lowering& call) {
  const double keep = 1 - call.number(2);
  const bool upscales = call.text("mode") == "upscale_in_train";
  if (call.flag("is_test")) return upscales ? 1 : keep;
  return upscales && keep > 0 ? 1 / keep : 1;
}

void dropout(Lowering& call) {
  if (call.flag("is_test")) return call.emit.assign(call.out(), call.in(0) * dropout_scale(call));
  View seed = call.optional(1);
  if (!seed && call.flag("fix_seed") && call.integer("seed") != 0)
    seed = call.emit.constant({call.integer("seed")});
  call.emit.draw(call.out(1), {Sequence::Kind::Bernoulli, 0, 1 - call.number(2)}, seed);
  call.emit.assign(call.out(), choose(call.out(1), call.in(0) * dropout_scale(call), 0));
}

void dropout_grad(Lowering& call) {
  call.emit.assign(call.out(),
                   (call.flag("is_test") ? call.in(1) : call.in(1) * call.in(0)) * dropout_scale(call));
}

// A seed of zero means the global generator, so only a seed that is known not to be zero fixes the mask.
bool has_fixed_seed(const OpContext& call) {
  const ValueId seed = call.op.operands[1];
  if (seed == kNone) return call.op.get("fix_seed", false) && call.op.get<std::int64_t>("seed", 0) != 0;
  const Op* source = call.producer(seed);
  if (source == nullptr) return false;
  if (source->name == "pd_op.randint") return source->get<std::int64_t>("low", 0) > 0;
  return source->name == "pd_op.seed" || constant_number(call, seed).value_or(0) >= 1;
}

void refine_dropout(const OpContext& call, Facts& facts) {
  const Op& op = call.op;
  if (!facts.is_in_test_mode) facts.unreliable.clear();  // in training there is always a mask
  if (facts.is_in_test_mode || has_fixed_seed(call)) {
    facts.effect = Effect::Pure;
  } else if (op.operands[0] != kNone && op.metadata.mesh.empty() && call.type(op.results[1]).is_tensor()) {
    facts.mask = 1;
  }
}

// dropout_grad scales the kept elements just as dropout does. It multiplies the others by zero, which
// would give -0 or NaN where dropout gives 0, so those are cleared first.
ValueId apply_dropout_mask(Builder& builder, const Op& op) {
  const ValueId input = op.operands[0];
  const ValueId mask = op.results[1];
  const Type& type = builder.program().type_of(input);
  const ValueId kept = TensorBuilder(builder).cast(mask, Element::Bool);
  const ValueId zeros = TensorBuilder(builder).full_like(input, 0);
  const ValueId cleared = emit(builder, "where", {kept, input, zeros}, {}, type);
  const std::vector attributes{pir::boolean("is_test", false),
                               pir::string("mode", op.get<std::string>("mode", ""))};
  return emit(builder, "dropout_grad", {mask, cleared, op.operands[2]}, attributes, type);
}

// Paddle's own `seed` op takes system entropy; `randint` obeys paddle.seed, and can leave out zero.
void add_dropout_seed(Builder& builder, Op& op) {
  if (op.facts.mask == kNone || op.operands[1] != kNone || op.get("fix_seed", false)) return;
  const std::vector attributes{pir::int32("low", 1),
                               pir::int32("high", std::numeric_limits<std::int32_t>::max()),
                               pir::dtype(Element::I32), pir::cpu_place()};
  op.operands[1] =
      emit(builder, "randint", {emit_int_array(builder, {1})}, attributes, Type::tensor(Element::I32, {1}));
}

void embedding(Lowering& call) {
  take(call.emit, call.out(), call.in(1), 0, call.in(0));
  if (const Index padding = call.integer("padding_idx", -1); padding >= 0)
    call.emit.assign(call.out(),
                     choose(equal(call.in(0).unsqueezed(-1), static_cast<double>(padding)), 0, call.out()));
}

}  // namespace

void add_layer_ops(OpTable& ops) {
  ops.add("matmul",
          {.shape = matmul_shape, .flops = product_flops, .lower = lower_matmul, .tiling = tiling::matmul});
  ops.add("matmul_grad", {.lower = matmul_grad});
  ops.add("bmm mv addmm baddbmm fc fused_gemm_epilogue", {.flops = product_flops});
  ops.add("linear_v2", {.flops = product_flops, .tiling = tiling::linear});

  ops.add("conv2d depthwise_conv2d",
          {.shape = [](const OpContext& c) { return window_shape(c, last_two(c.dims(1))); },
           .flops = convolution_flops,
           .lower = conv2d,
           .tiling = tiling::spelt("input=n... out=n...")});
  ops.add("conv2d_grad depthwise_conv2d_grad", {.lower = conv2d_grad});
  ops.add("conv2d_transpose", {.shape = transposed_convolution_shape, .flops = convolution_flops});
  ops.add(
      "conv2d_transpose_bias conv3d conv3d_transpose depthwise_conv2d_bias depthwise_conv2d_transpose "
      "depthwise_conv3d_bias conv1d_xpu conv2d_xpu conv2d_transpose_xpu",
      {.flops = convolution_flops});
  ops.add("pool2d", {.shape = pool_shape,
                     .lower = [](C c) { pool(c.emit, pool_of(c, 1, c.in(0)), c.out(), c.in(0)); },
                     .tiling = tiling::spelt("x=n... out=n...")});
  ops.add("pool2d_grad", {.lower = pool2d_grad});
  ops.add("nearest_interp bilinear_interp bicubic_interp", {.shape = interpolation_shape});

  ops.add("batch_norm instance_norm", {.gradient = scale_and_bias_gradient});
  ops.add("batch_norm_", {.lower = batch_norm});
  ops.add("batch_norm_grad", {.lower = batch_norm_grad});
  ops.add("layer_norm", {.lower = layer_norm, .tiling = tiling::layer_norm});
  ops.add("layer_norm_grad", {.lower = layer_norm_grad});
  ops.add("softmax", {.lower = [](C c) { softmax(c.emit, c.out_in_place(), c.in(0), c.integer("axis")); },
                      .tiling = tiling::along_axis});
  ops.add("log_softmax", {.tiling = tiling::along_axis});
  ops.add("softmax_grad", {.lower = [](C c) {
            softmax_gradient(c.emit, c.out_in_place(), c.in(0), c.in(1), c.integer("axis"));
          }});
  ops.add("cross_entropy_with_softmax", {.lower = cross_entropy, .tiling = tiling::along_axis});
  ops.add("cross_entropy_with_softmax_grad", {.lower = cross_entropy_grad});

  ops.add("dropout", {.refine = refine_dropout,
                      .lower = dropout,
                      .apply_mask = apply_dropout_mask,
                      .add_seed = add_dropout_seed});
  ops.add("dropout_grad", {.lower = dropout_grad, .tiling = tiling::pointwise});
  ops.add("embedding", {.lower = embedding, .tiling = tiling::spelt("x=* weight=.d out=*d")});
  ops.add("embedding_grad", {.lower = [](C c) {
            embedding_gradient(c.emit, c.out(), c.in(2), c.in(0), c.integer("padding_idx", -1));
          }});
}

}  // namespace graphopt::paddle
