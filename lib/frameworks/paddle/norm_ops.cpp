// Paddle's norms, and softmax.

#include "frameworks/paddle/paddle.hpp"
#include "frameworks/paddle/tiling.hpp"

namespace graphopt::paddle {
namespace {

// The kernels of these norms compute the gradients of both scale and bias, or of neither.
std::vector<ValueId> scale_and_bias_gradient(GradientCall call) {
  const Slot scale = framework().ops.at(call.op.name).signature->operand("scale");
  const bool has_both = call.op.operands[scale] != kNone && call.op.operands[scale + 1] != kNone;
  call.wanted[scale] = call.wanted[scale + 1] = has_both && (call.wanted[scale] || call.wanted[scale + 1]);
  return call_gradient_op(call);
}

void batch_norm(Lowering& call) {
  const View x = channels_first(call, call.in(0));
  const bool is_stored = uses_stored_statistics(call.op);
  const Norm norm = per_channel({x, call.optional(3), call.optional(4), is_stored ? call.in(1) : call.out(3),
                                 is_stored ? call.inverse_deviation(call.in(2), "epsilon") : call.out(4)});
  if (!is_stored) {
    const View variance = measure_norm(call.emit, norm, call.real("epsilon")).reshaped({x.dim(1)});
    const double keep = call.real("momentum");
    call.emit.assign({{call.in(1), call.in(1) * keep + call.out(3) * (1 - keep)},
                      {call.in(2), call.in(2) * keep + variance * (1 - keep)}});
  }
  normalize(call.emit, channels_first(call, call.out()), norm);
  for (const Slot slot : {1U, 2U}) call.result(slot).view = call.in(slot);
}

void batch_norm_grad(Lowering& call) {
  const View x = channels_first(call, call.in(0));
  const bool is_stored = uses_stored_statistics(call.op);
  const View inverse_deviation = is_stored ? call.inverse_deviation(call.in(4), "epsilon") : call.in(6);
  const Norm norm = per_channel({x, call.optional(1), {}, call.in(is_stored ? 3 : 5), inverse_deviation});
  norm_gradient(call.emit, norm, channels_first(call, call.in(8)),
                {channels_first(call, call.out(0)), per_channel(call.out(1), x), per_channel(call.out(2), x)},
                !is_stored);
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
                  call.emit.scratch(mean.shape(), precision_for(mean.element))};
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

/// An instance norm is a group norm with a group for each channel, but saves the inverse deviation where that
/// saves the variance.
Groups groups_of(const Lowering& call) {
  const View x = channels_first(call, call.in(0));
  return {x, call.integer("groups", x.dim(1))};
}

void group_norm(Lowering& call, bool saves_variance) {
  const Groups groups = groups_of(call);
  const View spread =
      saves_variance ? call.emit.scratch(call.result_shape(2), call.out(2).element) : call.out(2);
  const Norm norm = groups.of_norm({groups.like, call.optional(1), call.optional(2), call.out(1), spread});
  const View variance = measure_norm(call.emit, norm, call.real("epsilon"));
  if (saves_variance) call.emit.assign(groups.of_statistic(call.out(2)), variance);
  normalize(call.emit, groups.of_tensor(channels_first(call, call.out())), norm);
}

void group_norm_grad(Lowering& call, const View& mean, const View& inverse_deviation) {
  const Groups groups = groups_of(call);
  norm_gradient(call.emit, groups.of_norm({groups.like, call.optional(1), {}, mean, inverse_deviation}),
                groups.of_tensor(channels_first(call, named(call, "y_grad"))),
                {groups.of_tensor(channels_first(call, call.out(0))), groups.of_vector(call.out(1)),
                 groups.of_vector(call.out(2))});
}

Norm rms_norm_of(const Lowering& call, const View& inverse_deviation) {
  Dims shape = call.in(0).shape();
  for (std::size_t i = 0; i < std::min(shape.size(), call.integers("normalized_shape").size()); ++i)
    shape[shape.size() - 1 - i] = 1;
  return {call.in(0), call.optional(1), {}, {}, inverse_deviation.reshaped(shape)};
}

void rms_norm(Lowering& call) {
  const Norm norm = rms_norm_of(call, call.out(1));
  measure_norm(call.emit, norm, call.real("epsilon"));
  normalize(call.emit, call.out(), norm);
}

void log_softmax(Lowering& call) {
  call.emit.assign(call.out(),
                   log_sum_exp(call.emit, call.in(0), {call.integer("axis")}).subtract_from(call.in(0)));
}

}  // namespace

void add_norm_ops(OpTable& ops) {
  ops.add("batch_norm", {.lower = batch_norm, .gradient = scale_and_bias_gradient});
  ops.add("batch_norm_grad", {.lower = batch_norm_grad});
  ops.add("layer_norm", {.lower = layer_norm, .tiling = tiling::layer_norm});
  ops.add("layer_norm_grad", {.lower = layer_norm_grad, .decompose = tiling::kForEmptyTiles});
  ops.add("group_norm", {.lower = [](C c) { group_norm(c, true); }});
  ops.add("group_norm_grad",
          {.lower = [](C c) { group_norm_grad(c, c.in(4), c.inverse_deviation(c.in(5), "epsilon")); }});
  ops.add("instance_norm", {.lower = [](C c) { group_norm(c, false); }, .gradient = scale_and_bias_gradient});
  ops.add("instance_norm_grad", {.lower = [](C c) { group_norm_grad(c, c.in(3), c.in(4)); }});
  ops.add("rms_norm", {.lower = rms_norm});
  ops.add("rms_norm_grad", {.lower = [](C c) {
            norm_gradient(c.emit, rms_norm_of(c, c.in(2)), c.in(3), {c.out(0), c.out(1)});
          }});

  ops.add("softmax", {.lower = [](C c) { softmax(c.emit, c.out_in_place(), c.in(0), c.integer("axis")); },
                      .tiling = tiling::along_axis});
  ops.add("softmax_grad", {.lower = [](C c) {
            softmax_gradient(c.emit, c.out_in_place(), c.in(0), c.in(1), c.integer("axis"));
          }});
  ops.add("log_softmax", {.lower = log_softmax, .tiling = tiling::along_axis});
  ops.add("log_softmax_grad",
          {.lower = [](C c) { log_softmax_gradient(c.emit, c.out(), c.in(0), c.in(1), c.integer("axis")); }});
}

}  // namespace graphopt::paddle
