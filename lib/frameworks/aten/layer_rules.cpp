// ATen ops that combine many elements: products, reductions, norms and optimizers.

#include "frameworks/aten/arguments.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace graphopt::aten {
namespace {

using namespace kernels;

/// Axis 0 or 1 of an attribute that has one number for both, or one for each.
Index of_axis(const Lowering& call, std::string_view name, std::size_t axis, Index fallback) {
  const Dims numbers = call.integers(name);
  return numbers.empty() ? fallback : numbers[std::min(axis, numbers.size() - 1)];
}

Convolution convolution_of(const Lowering& call, Convolution::Finds finds) {
  Lowering::require(!call.flag("transposed"), "a transposed convolution");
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
  Lowering::require(of_axis(call, "dilation", 0, 1) == 1 && of_axis(call, "dilation", 1, 1) == 1,
                    "dilated pooling");
  const auto window = [&](std::size_t axis) {
    const Index size = of_axis(call, "kernel_size", axis, 1);
    return Window{size, of_axis(call, "stride", axis, size), of_axis(call, "padding", axis, 0)};
  };
  pool(call.emit, {Pool::Kind::Maximum, window(0), window(1)}, call.out(0), call.in(0), call.out(1));
}

void addmm(Lowering& call) {
  call.emit.assign(call.out(), call.real("beta", 1) == 0 ? Formula(0) : call.in(0) * call.real("beta", 1));
  matmul(call.emit, call.out(), call.in(1), call.in(2), call.real("alpha", 1), 1);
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

Norm batch_norm_of(const Lowering& call, Slot input, const View& bias, const View& mean,
                   const View& inverse_deviation) {
  const View like = call.in(input);
  return {like, per_channel(call.optional(input + 1), like), per_channel(bias, like), per_channel(mean, like),
          per_channel(inverse_deviation, like)};
}

View inverse_deviation_of(Lowering& call, const View& variance) {
  const View result = call.emit.scratch(variance.shape());
  call.emit.assign(result, 1 / kernels::call(Function::Sqrt, variance + call.real("eps")));
  return result;
}

void stored_batch_norm(Lowering& call) {
  normalize(call.emit, call.out(),
            batch_norm_of(call, 0, call.optional(2), call.in(3), inverse_deviation_of(call, call.in(4))));
  for (const Slot slot : {1U, 2U}) call.emit.assign(call.out(slot), 0);
}

void batch_norm(Lowering& call) {
  Lowering::require(call.flag("training"), "training=false");
  const Norm norm = batch_norm_of(call, 0, call.optional(2), call.out(1), call.out(2));
  const View variance = measure_norm(call.emit, norm, call.real("eps")).reshaped({norm.input.dim(1)});
  normalize(call.emit, call.out(), norm);
  const double count = static_cast<double>(norm.input.elements()) / static_cast<double>(norm.input.dim(1));
  const double rate = call.real("momentum");
  call.emit.assign({{call.out(3), call.in(3) * (1 - rate) + call.out(1) * rate},
                    {call.out(4), call.in(4) * (1 - rate) + variance * (rate * count / (count - 1))}});
}

void batch_norm_backward(Lowering& call) {
  const bool trains = call.flag("train");
  const Norm norm = batch_norm_of(call, 1, {}, call.in(trains ? 5 : 3),
                                  trains ? call.in(6) : inverse_deviation_of(call, call.in(4)));
  norm_gradient(call.emit, norm, call.in(0),
                {call.out(0), per_channel(call.out(1), norm.input), per_channel(call.out(2), norm.input)},
                trains);
}

Attention attention_of(const Lowering& call, Slot query, const View& mask, const View& output,
                       const View& log_sum) {
  Lowering::require(call.real("dropout_p", 0) == 0, "attention with dropout");
  Lowering::require(call.in(query).dim(1) == call.in(query + 1).dim(1), "grouped-query attention");
  const double scale = call.real("scale", 1 / std::sqrt(static_cast<double>(call.in(query).dim(-1))));
  return {call.in(query), call.in(query + 1),    call.in(query + 2), mask, output, log_sum,
          scale,          call.flag("is_causal")};
}

void log_softmax_backward(Lowering& call) {
  const View total = call.emit.scratch(reduced_shape(call.in(0), {call.integer("dim")}));
  call.emit.sum({{total, call.in(0)}});
  call.emit.assign(call.out(), call.in(0) - kernels::call(Function::Exp, call.in(1)) * total);
}

void vector_norm(Lowering& call) {
  Lowering::require(call.real("ord", 2) == 2, "a norm other than the 2-norm");
  sum_over(call.emit, call.out(), power(call.in(0), 2), call.in(0), call.integers("dim"), false);
  call.emit.assign(call.out(), kernels::call(Function::Sqrt, call.out()));
}

void cumsum(Lowering& call) {
  const Index axis = call.integer("dim");
  call.emit.emit(
      {Scan{},
       {call.out().transposed(axis, -1), call.in(0).broadcast(call.result_shape()).transposed(axis, -1)}});
}

void adam(Lowering& call) {
  const std::vector<std::string> betas = items_of(call, "betas");
  if (betas.size() != 2) fail("it needs two betas");
  Adam step{call.in(0),      call.in(1),
            call.in(2),      call.in(3),
            call.in(4),      {parse_real(betas[0]).value_or(NAN), parse_real(betas[1]).value_or(NAN)},
            call.real("eps")};
  (call.flag("decoupled_weight_decay") ? step.decoupled_decay : step.decay) = call.real("weight_decay");
  call.emit.suggest(call.in(5), Buffer::Start::Exactly, 0);
  call.emit.assign(call.in(5), call.in(5) + 1);
  const View count = call.emit.contiguous(call.in(5), Element::F64);
  descend(call.emit, step, {power(step.betas[0], count), power(step.betas[1], count)});
}

}  // namespace

void add_layer_rules(LoweringRules& rules) {
  add_rule(rules, {"mm", "bmm"},
           [](Lowering& call) { matmul(call.emit, call.out(), call.in(0), call.in(1)); });
  add_rule(rules, {"addmm"}, addmm);
  add_rule(rules, {"convolution"}, convolution);
  add_rule(rules, {"convolution_backward"}, convolution_backward);
  add_rule(rules, {"max_pool2d_with_indices"}, max_pool);
  add_rule(rules, {"max_pool2d_with_indices_backward"},
           [](Lowering& call) { max_pool_gradient(call.emit, call.out(), call.in(0), call.in(2)); });
  add_rule(rules, {"native_layer_norm"}, layer_norm);
  add_rule(rules, {"native_layer_norm_backward"}, [](Lowering& call) {
    norm_gradient(call.emit, {call.in(1), call.optional(4), {}, call.in(2), call.in(3)}, call.in(0),
                  {call.out(0), call.out(1), call.out(2)});
  });
  add_rule(rules, {"_native_batch_norm_legit_functional"}, batch_norm);
  add_rule(rules, {"_native_batch_norm_legit_no_training"}, stored_batch_norm);
  add_rule(rules, {"native_batch_norm_backward"}, batch_norm_backward);
  add_rule(rules, {"_softmax"},
           [](Lowering& call) { softmax(call.emit, call.out(), call.in(0), call.integer("dim")); });
  add_rule(rules, {"_safe_softmax"},
           [](Lowering& call) { softmax(call.emit, call.out(), call.in(0), call.integer("dim"), true); });
  add_rule(rules, {"_softmax_backward_data"}, [](Lowering& call) {
    softmax_gradient(call.emit, call.out(), call.in(1), call.in(0), call.integer("dim"));
  });
  add_rule(rules, {"_log_softmax"}, [](Lowering& call) {
    call.emit.assign(call.out(), call.in(0) - log_sum_exp(call.emit, call.in(0), call.integer("dim")));
  });
  add_rule(rules, {"_log_softmax_backward_data"}, log_softmax_backward);
  add_rule(rules, {"_scaled_dot_product_flash_attention_for_cpu"}, [](Lowering& call) {
    attend(call.emit, attention_of(call, 0, call.optional(3), call.out(0), call.out(1)));
  });
  add_rule(rules, {"_scaled_dot_product_flash_attention_for_cpu_backward"}, [](Lowering& call) {
    attention_gradient(call.emit, attention_of(call, 1, call.optional(6), call.in(4), call.in(5)), call.in(0),
                       {call.out(0), call.out(1), call.out(2)});
  });
  add_rule(rules, {"sum", "sum.dim_IntList"}, [](Lowering& call) {
    sum_over(call.emit, call.out(), call.in(0), call.in(0), call.integers("dim"), false);
  });
  add_rule(rules, {"mean", "mean.dim"}, [](Lowering& call) {
    sum_over(call.emit, call.out(), call.in(0), call.in(0), call.integers("dim"), true);
  });
  add_rule(rules, {"linalg_vector_norm"}, vector_norm);
  add_rule(rules, {"cumsum"}, cumsum);
  rules["graphopt.sgd.default"] = [](Lowering& call) {
    descend(call.emit, {call.in(0), call.in(1), call.in(2), call.optional(3), call.real("momentum", 0),
                        call.flag("nesterov"), call.real("weight_decay", 0)});
  };
  rules["graphopt.adam.default"] = adam;
}

}  // namespace graphopt::aten
