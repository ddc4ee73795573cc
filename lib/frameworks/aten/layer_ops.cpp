// ATen ops that combine many elements: products, reductions and norms.

#include "frameworks/aten/aten.hpp"
#include "frameworks/aten/tiling.hpp"

namespace graphopt::aten {
namespace {

/// Axis 0 or 1 of an attribute that has one number for both, or one for each.
Index of_axis(const Lowering& call, std::string_view name, std::size_t axis, Index fallback) {
  const Dims numbers = call.integers(name);
  return numbers.empty() ? fallback : numbers[std::min(axis, numbers.size() - 1)];
}

Convolution convolution_of(const Lowering& call, Convolution::Finds finds) {
  require(!call.flag("transposed"), "a transposed convolution");
  const auto window = [&](std::size_t axis) {
    return Window{1, of_axis(call, "stride", axis, 1), of_axis(call, "padding", axis, 0),
                  of_axis(call, "dilation", axis, 1)};
  };
  return {finds, window(0), window(1), call.integer("groups", 1)};
}

void convolution(Lowering& call) {
  convolve(call.emit, convolution_of(call, Convolution::Finds::Features), call.in(0), call.in(1), call.out());
  if (call.optional(2)) call.emit.assign(call.out(), call.out() + per_channel(call.in(2), call.out()));
}

void convolution_backward(Lowering& call) {
  if (call.out(0))
    convolve(call.emit, convolution_of(call, Convolution::Finds::Image), call.out(0), call.in(2), call.in(0));
  if (call.out(1))
    convolve(call.emit, convolution_of(call, Convolution::Finds::Filter), call.in(1), call.out(1),
             call.in(0));
  if (call.out(2)) call.emit.sum({{per_channel(call.out(2), call.in(0)), call.in(0)}});
}

void max_pool(Lowering& call) {
  require(of_axis(call, "dilation", 0, 1) == 1 && of_axis(call, "dilation", 1, 1) == 1, "dilated pooling");
  const auto window = [&](std::size_t axis) {
    const Index size = of_axis(call, "kernel_size", axis, 1);
    return Window{size, of_axis(call, "stride", axis, size), of_axis(call, "padding", axis, 0)};
  };
  pool(call.emit, {Pool::Kind::Maximum, window(0), window(1)}, call.out(0), call.in(0), call.out(1));
}

void addmm_into(Lowering& call, const View& output) {
  call.emit.assign(output, call.real("beta", 1) == 0 ? Formula(0) : call.in(0) * call.real("beta", 1));
  matmul(call.emit, output, call.in(1), call.in(2), call.real("alpha", 1), 1);
}

void addmm_out(Lowering& call) {
  addmm_into(call, call.in(3));
  call.set(0, call.in(3));
}

void layer_norm(Lowering& call) {
  // Statistics that are to be stored in half precision would spoil the result.
  const bool is_exact = call.out(1).element == Element::F32 || call.out(1).element == Element::F64;
  const auto statistic = [&](Slot slot) {
    return is_exact ? call.out(slot) : call.emit.scratch(call.result_shape(slot));
  };
  const Norm norm{call.in(0), call.optional(1), call.optional(2), statistic(1), statistic(2)};
  measure_norm(call.emit, norm, call.real("eps"));
  normalize(call.emit, call.out(), norm);
  call.emit.assign(call.out(1), norm.mean);
  call.emit.assign(call.out(2), norm.inverse_deviation);
}

void stored_batch_norm(Lowering& call) {
  normalize(call.emit, call.out(),
            per_channel({call.in(0), call.optional(1), call.optional(2), call.in(3),
                         call.inverse_deviation(call.in(4), "eps")}));
  for (const Slot slot : {1U, 2U}) call.emit.assign(call.out(slot), 0);
}

void batch_norm(Lowering& call) {
  require(call.flag("training"), "training=false");
  const Norm norm = per_channel({call.in(0), call.optional(1), call.optional(2), call.out(1), call.out(2)});
  const View variance = measure_norm(call.emit, norm, call.real("eps")).reshaped({norm.input.dim(1)});
  normalize(call.emit, call.out(), norm);
  const double count = static_cast<double>(norm.input.elements()) / static_cast<double>(norm.input.dim(1));
  const double rate = call.real("momentum");
  call.emit.assign({{call.out(3), call.in(3) * (1 - rate) + call.out(1) * rate},
                    {call.out(4), call.in(4) * (1 - rate) + variance * (rate * count / (count - 1))}});
}

bool append_stored_batch_norm(Builder& builder, const Op& op) {
  if (op.results.size() != 5 || op.operands.size() != 5) return false;
  Op stored{.name = "aten._native_batch_norm_legit_no_training.default",
            .operands = op.operands,
            .results = {op.results[0]},
            .attributes = op.attributes};
  stored.erase("training");
  for (int i = 0; i < 2; ++i)
    stored.results.push_back(
        builder.add_value(builder.intern(Type::tensor(Element::F32, {0})), "added.statistic"));
  append(builder, std::move(stored));
  fill_other_results(builder, op, op.operands[3]);
  return true;
}

void batch_norm_backward(Lowering& call) {
  const bool trains = call.flag("train");
  const View inverse_deviation = trains ? call.in(6) : call.inverse_deviation(call.in(4), "eps");
  const Norm norm =
      per_channel({call.in(1), call.optional(2), {}, call.in(trains ? 5 : 3), inverse_deviation});
  norm_gradient(call.emit, norm, call.in(0),
                {call.out(0), per_channel(call.out(1), norm.input), per_channel(call.out(2), norm.input)},
                trains);
}

Attention attention_of(const Lowering& call, Slot query, const View& mask, const View& output,
                       const View& log_sum) {
  require(call.real("dropout_p", 0) == 0, "attention with dropout");
  require(call.in(query).dim(1) == call.in(query + 1).dim(1), "grouped-query attention");
  const double scale = call.real("scale", 1 / std::sqrt(static_cast<double>(call.in(query).dim(-1))));
  return {call.in(query), call.in(query + 1),    call.in(query + 2), mask, output, log_sum,
          scale,          call.flag("is_causal")};
}

void log_softmax_backward(Lowering& call) {
  const View total = call.emit.summed(call.in(0), reduced_shape(call.in(0), {call.integer("dim")}));
  call.emit.assign(call.out(), call.in(0) - exp_of(call.in(1)) * total);
}

void vector_norm(Lowering& call) {
  require(call.real("ord", 2) == 2, "a norm other than the 2-norm");
  sum_over(call.emit, call.out(), power(call.in(0), 2), call.in(0), call.integers("dim"), false);
  call.emit.assign(call.out(), sqrt_of(call.out()));
}

void cumsum(Lowering& call) {
  const Index axis = call.integer("dim");
  call.emit.emit(
      {Scan{},
       {call.out().transposed(axis, -1), call.in(0).broadcast(call.result_shape()).transposed(axis, -1)}});
}

void flash_attention_backward(Lowering& call) {
  attention_gradient(call.emit, attention_of(call, 1, call.optional(6), call.in(4), call.in(5)), call.in(0),
                     {call.out(0), call.out(1), call.out(2)});
}

void layer_norm_backward(Lowering& call) {
  norm_gradient(call.emit, {call.in(1), call.optional(4), {}, call.in(2), call.in(3)}, call.in(0),
                {call.out(0), call.out(1), call.out(2)});
}

void add_over_axes(Lowering& call, bool takes_mean) {
  sum_over(call.emit, call.out(), call.in(0), call.in(0), call.integers("dim"), takes_mean);
}

}  // namespace

void add_layer_ops(OpTable& ops) {
  ops.add("mm bmm", {.lower = [](C c) { matmul(c.emit, c.out(), c.in(0), c.in(1)); },
                     .tiling = tiling::spelt("*mk *kn *mn", {{0}, {1}})});
  ops.add("addmm", {.lower = [](C c) { addmm_into(c, c.out()); }, .tiling = tiling::addmm});
  ops.add("addmm.out", {.lower = addmm_out, .decompose = tiling::fused_sum_as_product});
  ops.add("convolution", {.lower = convolution, .tiling = tiling::convolution});
  ops.add("convolution_backward", {.lower = convolution_backward, .tiling = tiling::convolution_backward});
  ops.add("max_pool2d_with_indices", {.lower = max_pool, .tiling = tiling::spelt("*.. *.. *..")});
  ops.add("max_pool2d_with_indices_backward",
          {.lower = [](C c) { max_pool_gradient(c.emit, c.out(), c.in(0), c.in(2)); },
           .tiling = tiling::spelt("*.. *.. *.. *..", {{0}})});
  ops.add("_scaled_dot_product_flash_attention_for_cpu",
          {.queries = 0,
           .lower = [](C c) { attend(c.emit, attention_of(c, 0, c.optional(3), c.out(0), c.out(1))); },
           .tiling = tiling::attention});
  ops.add("_scaled_dot_product_flash_attention_for_cpu_backward",
          {.queries = 1, .lower = flash_attention_backward, .tiling = tiling::attention_backward});
  ops.add(
      "_scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention "
      "_scaled_dot_product_cudnn_attention",
      {.queries = 0, .tiling = tiling::card_attention});
  ops.add(
      "_scaled_dot_product_flash_attention_backward _scaled_dot_product_efficient_attention_backward "
      "_scaled_dot_product_cudnn_attention_backward",
      {.queries = 1, .tiling = tiling::card_attention_backward});

  ops.add("native_layer_norm", {.lower = layer_norm, .tiling = tiling::layer_norm});
  ops.add("native_layer_norm_backward",
          {.lower = layer_norm_backward, .tiling = tiling::layer_norm_backward});
  ops.add("_native_batch_norm_legit _batch_norm_with_update", {.facts = {.writes = {3, 4}}});
  ops.add("_native_batch_norm_legit_functional",
          {.lower = batch_norm, .append_for_inference = append_stored_batch_norm});
  ops.add("_native_batch_norm_legit_no_training", {.lower = stored_batch_norm});
  ops.add("native_batch_norm_backward", {.lower = batch_norm_backward});
  ops.add("_fused_moving_avg_obs_fq_helper fused_moving_avg_obs_fake_quant",
          {.facts = {.writes = {3, 4, 5, 6}}});

  ops.add("_softmax", {.lower = [](C c) { softmax(c.emit, c.out(), c.in(0), c.integer("dim")); },
                       .tiling = tiling::along_dim()});
  ops.add("_safe_softmax", {.lower = [](C c) { softmax(c.emit, c.out(), c.in(0), c.integer("dim"), true); },
                            .tiling = tiling::along_dim()});
  ops.add("_softmax_backward_data",
          {.lower = [](C c) { softmax_gradient(c.emit, c.out(), c.in(1), c.in(0), c.integer("dim")); },
           .tiling = tiling::along_dim({{0}})});
  ops.add("_log_softmax", {.lower =
                               [](C c) {
                                 c.emit.assign(
                                     c.out(),
                                     log_sum_exp(c.emit, c.in(0), c.integer("dim")).subtract_from(c.in(0)));
                               },
                           .tiling = tiling::along_dim()});
  ops.add("_log_softmax_backward_data", {.lower = log_softmax_backward, .tiling = tiling::along_dim({{0}})});
  ops.add("sum sum.dim_IntList",
          {.lower = [](C c) { add_over_axes(c, false); }, .tiling = tiling::reduction(true, {{0}})});
  ops.add("mean mean.dim", {.lower = [](C c) { add_over_axes(c, true); },
                            .tiling = tiling::reduction(false, {{0}}),
                            .decompose = tiling::mean_as_sum});
  ops.add("linalg_vector_norm", {.lower = vector_norm, .tiling = tiling::reduction(false)});
  ops.add("amax amin logsumexp max.dim min.dim argmax argmin var.correction",
          {.tiling = tiling::reduction(false)});
  ops.add("cumsum", {.lower = cumsum, .tiling = tiling::along_dim()});
}

}  // namespace graphopt::aten
