// Kernels for Paddle's layers, their gradients and its optimizers.

#include "frameworks/lowering.hpp"
#include "support/error.hpp"

namespace graphopt::paddle {
namespace {

using namespace kernels;

View as_factor(const Lowering& call, const View& view, std::string_view transposed) {
  Lowering::require(view.rank >= 2, "a product with a vector");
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

Window window_of(const Lowering& call, std::size_t axis, Index size) {
  Lowering::require(call.text("data_format", "NCHW") == "NCHW", "a data format other than NCHW");
  Lowering::require(
      call.text("padding_algorithm", "EXPLICIT") == "EXPLICIT" && call.integers("paddings").size() == 2,
      "padding that is not one number for each axis");
  const auto of_axis = [&](std::string_view name) {
    return axis < call.integers(name).size() ? call.integers(name)[axis] : 1;
  };
  return {size, of_axis("strides"), of_axis("paddings"), of_axis("dilations")};
}

Convolution convolution_of(const Lowering& call, Convolution::Finds finds) {
  return {finds, window_of(call, 0, 1), window_of(call, 1, 1), call.integer("groups", 1)};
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

bool uses_stored_statistics(const Lowering& call) {
  Lowering::require(call.text("data_format", "NCHW") == "NCHW", "a data format other than NCHW");
  return call.flag("use_global_stats") || (call.flag("is_test") && !call.flag("trainable_statistics"));
}

View inverse_deviation_of(Lowering& call, const View& variance) {
  const View result = call.emit.scratch(variance.shape());
  call.emit.assign(result, 1 / kernels::call(Function::Sqrt, variance + call.real("epsilon")));
  return result;
}

void batch_norm(Lowering& call) {
  const View x = call.in(0);
  const bool is_stored = uses_stored_statistics(call);
  const Norm norm{x, per_channel(call.optional(3), x), per_channel(call.optional(4), x),
                  per_channel(is_stored ? call.in(1) : call.out(3), x),
                  per_channel(is_stored ? inverse_deviation_of(call, call.in(2)) : call.out(4), x)};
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
  const bool is_stored = uses_stored_statistics(call);
  const Norm norm{x,
                  per_channel(call.optional(1), x),
                  {},
                  per_channel(call.in(is_stored ? 3 : 5), x),
                  per_channel(is_stored ? inverse_deviation_of(call, call.in(4)) : call.in(6), x)};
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
  const Norm norm{as_norm_rows(call, call.in(0)),
                  call.optional(1),
                  {},
                  as_column(call.in(3)),
                  inverse_deviation_of(call, as_column(call.in(4)))};
  norm_gradient(call.emit, norm, as_norm_rows(call, call.in(5)),
                {as_norm_rows(call, call.out(0)), call.out(1), call.out(2)});
}

/// For each row its class, with 0 for one that is ignored, and whether it counts.
std::pair<View, View> read_labels(Lowering& call, const View& labels, const View& scores) {
  Lowering::require(!call.flag("soft_label") && call.flag("use_softmax", true),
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
  const View log_sum = log_sum_exp(call.emit, call.in(0), axis);
  call.emit.assign(call.out(1), choose(counts, log_sum - picked, 0));
  call.emit.assign(call.out_in_place(0), kernels::call(Function::Exp, call.in(0) - log_sum));
}

void cross_entropy_grad(Lowering& call) {
  const auto [classes, counts] = read_labels(call, call.in(0), call.in(1));
  const View slopes = call.emit.scratch(classes.shape(), call.in(1).element);
  call.emit.assign(slopes, choose(counts, call.in(2) * -1, 0));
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

void embedding(Lowering& call) {
  take(call.emit, call.out(), call.in(1), 0, call.in(0));
  if (const Index padding = call.integer("padding_idx", -1); padding >= 0)
    call.emit.assign(call.out(),
                     choose(equal(call.in(0).unsqueezed(-1), static_cast<double>(padding)), 0, call.out()));
}

/// Runs `update` on the full-precision copy of the parameter if there is one, and passes written operands on.
void optimize(Lowering& call, Slot master, const std::function<void(const View&)>& update) {
  const bool has_master = call.flag("multi_precision") && call.optional(master);
  update(call.in(has_master ? master : 0));
  if (has_master) call.emit.assign(call.in(0), call.in(master));
  for (const Alias view : call.op.facts.views) call.set(view.result, call.in(view.operand));
}

View one_number(const Lowering& call, Slot slot) { return call.in(slot).reshaped({}); }

void momentum(Lowering& call) {
  const double decay =
      call.text("regularization_method") == "l2_decay" ? call.real("regularization_coeff") : 0;
  optimize(call, 4, [&](const View& parameter) {
    descend(call.emit, {parameter, call.in(1), one_number(call, 3), call.in(2), call.real("mu"),
                        call.flag("use_nesterov"), decay, call.real("rescale_grad", 1)});
  });
}

void adam(Lowering& call) {
  Lowering::require(!call.flag("amsgrad") && !call.optional(9), "amsgrad, or an update that may be skipped");
  optimize(call, 8, [&](const View& parameter) {
    const Adam step{parameter,
                    call.in(1),
                    one_number(call, 2),
                    call.in(3),
                    call.in(4),
                    {call.number(10), call.number(11)},
                    call.number(12),
                    0,
                    call.flag("with_decay") ? call.real("coeff") : 0,
                    call.real("lr_ratio", 1)};
    descend(call.emit, step, {one_number(call, 6), one_number(call, 7)});
    for (const Slot i : {0U, 1U}) {
      call.emit.suggest(call.in(6 + i), Buffer::Start::Exactly, step.betas.at(i));
      if (!call.flag("use_global_beta_pow"))
        call.emit.assign(call.in(6 + i), call.in(6 + i) * step.betas.at(i));
    }
  });
}

}  // namespace

void add_layer_rules(LoweringRules& rules) {
  rules["pd_op.matmul"] = [](Lowering& call) {
    product_of(call.emit, call.out(), as_factor(call, call.in(0), "transpose_x"),
               as_factor(call, call.in(1), "transpose_y"));
  };
  rules["pd_op.matmul_grad"] = matmul_grad;
  rules["pd_op.conv2d"] = rules["pd_op.depthwise_conv2d"] = [](Lowering& call) {
    convolve(call.emit, convolution_of(call, Convolution::Finds::Features), call.in(0), call.in(1),
             call.out());
  };
  rules["pd_op.conv2d_grad"] = rules["pd_op.depthwise_conv2d_grad"] = [](Lowering& call) {
    if (call.out(0))
      convolve(call.emit, convolution_of(call, Convolution::Finds::Image), call.out(0), call.in(1),
               call.in(2));
    if (call.out(1))
      convolve(call.emit, convolution_of(call, Convolution::Finds::Filter), call.in(0), call.out(1),
               call.in(2));
  };
  rules["pd_op.pool2d"] = [](Lowering& call) {
    pool(call.emit, pool_of(call, 1, call.in(0)), call.out(), call.in(0));
  };
  rules["pd_op.pool2d_grad"] = pool2d_grad;
  rules["pd_op.batch_norm_"] = batch_norm;
  rules["pd_op.batch_norm_grad"] = batch_norm_grad;
  rules["pd_op.layer_norm"] = layer_norm;
  rules["pd_op.layer_norm_grad"] = layer_norm_grad;
  rules["pd_op.softmax"] = [](Lowering& call) {
    softmax(call.emit, call.out_in_place(), call.in(0), call.integer("axis"));
  };
  rules["pd_op.softmax_grad"] = [](Lowering& call) {
    softmax_gradient(call.emit, call.out_in_place(), call.in(0), call.in(1), call.integer("axis"));
  };
  rules["pd_op.cross_entropy_with_softmax"] = cross_entropy;
  rules["pd_op.cross_entropy_with_softmax_grad"] = cross_entropy_grad;
  rules["pd_op.dropout"] = dropout;
  rules["pd_op.dropout_grad"] = [](Lowering& call) {
    call.emit.assign(call.out(),
                     (call.flag("is_test") ? call.in(1) : call.in(1) * call.in(0)) * dropout_scale(call));
  };
  rules["pd_op.embedding"] = embedding;
  rules["pd_op.embedding_grad"] = [](Lowering& call) {
    embedding_gradient(call.emit, call.out(), call.in(2), call.in(0), call.integer("padding_idx", -1));
  };
  rules["pd_op.sgd_"] = [](Lowering& call) {
    optimize(call, 3, [&](const View& parameter) {
      descend(call.emit, Momentum{parameter, call.in(2), one_number(call, 1)});
    });
  };
  rules["pd_op.momentum_"] = momentum;
  rules["pd_op.adam_"] = rules["pd_op.adamw_"] = adam;
}

}  // namespace graphopt::paddle
