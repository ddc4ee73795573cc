// Activations, and the layers that reduce along an axis: softmax, attention and norms.

#include <algorithm>
#include <limits>
#include <numbers>

#include "kernels/layers.hpp"
#include "support/error.hpp"

namespace graphopt::kernels {
namespace {

constexpr double kCubicWeight = 0.044715;
constexpr double kRootOfTwoOverPi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double kMinusInfinity = -std::numeric_limits<double>::infinity();

Formula exp_of(const Formula& x) { return call(Function::Exp, x); }
Formula gelu_tanh(const Formula& x) {
  return call(Function::Tanh, x * (x * x * (kRootOfTwoOverPi * kCubicWeight) + kRootOfTwoOverPi));
}
Formula normal_cdf(const Formula& x) {
  return call(Function::Erf, x * (1 / std::numbers::sqrt2)) * 0.5 + 0.5;
}

View statistic_for(Emitter& emit, const View& input, const Dims& shape) {
  return emit.scratch(shape, input.element == Element::F64 ? Element::F64 : Element::F32);
}

/// The shift for a stable softmax: each row's maximum, or 0 if that is -inf.
View row_offsets(Emitter& emit, const View& input, Index axis) {
  const View largest = statistic_for(emit, input, reduced_shape(input, {axis}));
  emit.find_maximum(largest, input);
  emit.assign(largest, choose(equal(largest, kMinusInfinity), 0, largest));
  return largest;
}

/// Computes attention scores for one item of the batch at a time, to bound scratch memory.
class Scorer {
 public:
  Scorer(Emitter& emit, const Attention& attention) : emit_(emit), attention_(attention) {
    const View& query = attention.query;
    if (query.rank != 4) fail("its query must have four axes");
    scores = emit.scratch({query.dims[1], query.dims[2], attention.key.dim(2)});
    if (!attention.is_causal) return;
    positions_ = emit.scratch({std::max(scores.dims[1], scores.dims[2])});
    emit.emit({Sequence{}, {positions_}});
  }

  /// Fills `scores` with the products, and returns them as masked.
  Formula masked(Index item) {
    matmul(emit_, scores, attention_.query.selected(0, item), attention_.key.selected(0, item).transposed(),
           attention_.scale);
    Formula result = scores;
    if (attention_.mask) {
      const View mask =
          attention_.mask
              .broadcast({attention_.query.dims[0], scores.dims[0], scores.dims[1], scores.dims[2]})
              .selected(0, item);
      result = mask.element == Element::Bool ? choose(mask, result, kMinusInfinity) : result + mask;
    }
    if (!positions_) return result;
    return choose(at_most(positions_.sliced(0, 0, scores.dims[2]),
                          positions_.sliced(0, 0, scores.dims[1]).unsqueezed(1)),
                  result, kMinusInfinity);
  }

  View scores;

 private:
  Emitter& emit_;
  const Attention& attention_;
  View positions_;
};

}  // namespace

Formula sigmoid(const Formula& x) { return 1 / (1 + exp_of(x * -1)); }
Formula gelu(const Formula& x, bool by_tanh) {
  return x * (by_tanh ? gelu_tanh(x) * 0.5 + 0.5 : normal_cdf(x));
}

Formula gelu_slope(const Formula& x, bool by_tanh) {
  if (!by_tanh) return normal_cdf(x) + x * exp_of(x * x * -0.5) * (kRootOfTwoOverPi / 2);
  const Formula t = gelu_tanh(x);
  return (1 + t + x * (1 - t * t) * (x * x * (3 * kRootOfTwoOverPi * kCubicWeight) + kRootOfTwoOverPi)) * 0.5;
}

Dims reduced_shape(const View& view, const Dims& axes) {
  Dims shape = axes.empty() ? Dims(static_cast<std::size_t>(view.rank), 1) : view.shape();
  for (std::size_t i = 0; view.rank > 0 && i < axes.size(); ++i)
    shape[static_cast<std::size_t>(view.axis(axes[i]))] = 1;
  return shape;
}

void sum_over(Emitter& emit, const View& output, const Formula& terms, const View& like, const Dims& axes,
              bool takes_mean) {
  const double scale =
      takes_mean ? static_cast<double>(output.elements()) / static_cast<double>(like.elements()) : 1;
  emit.sum({{output.reshaped(reduced_shape(like, axes)), terms}}, scale);
}

void softmax(Emitter& emit, const View& output, const View& input, Index axis, bool is_safe) {
  Formula weights = exp_of(input - row_offsets(emit, input, axis));
  if (output.element == Element::F32) {  // it can hold them without rounding
    emit.assign(output, weights);
    weights = output;
  }
  const View total = statistic_for(emit, input, reduced_shape(input, {axis}));
  emit.sum({{total, weights}});
  emit.assign(total, is_safe ? choose(total, 1 / total, 0) : 1 / total);
  emit.assign(output, weights * total);
}

void softmax_gradient(Emitter& emit, const View& output, const View& softmax, const View& gradient,
                      Index axis) {
  const View mean = statistic_for(emit, softmax, reduced_shape(softmax, {axis}));
  emit.sum({{mean, softmax * gradient}});
  emit.assign(output, softmax * (gradient - mean));
}

View log_sum_exp(Emitter& emit, const View& input, Index axis) {
  const View largest = row_offsets(emit, input, axis);
  const View total = statistic_for(emit, input, largest.shape());
  emit.sum({{total, exp_of(input - largest)}});
  emit.assign(total, call(Function::Log, total) + largest);
  return total;
}

void attend(Emitter& emit, const Attention& attention) {
  Scorer scorer(emit, attention);
  const View& scores = scorer.scores;
  for (Index item = 0; item < attention.query.dims[0]; ++item) {
    emit.assign(scores, scorer.masked(item));
    const View largest = row_offsets(emit, scores, -1);
    const View total = emit.scratch(largest.shape());
    emit.assign(scores, exp_of(scores - largest));
    emit.sum({{total, scores}});
    const View output = attention.output.selected(0, item);
    matmul(emit, output, scores, attention.value.selected(0, item));
    emit.assign(output, choose(total, output / total, 0));
    emit.assign(attention.log_sum.selected(0, item).unsqueezed(-1),
                choose(total, call(Function::Log, total) + largest, 0));
  }
}

void attention_gradient(Emitter& emit, const Attention& attention, const View& gradient,
                        const std::array<View, 3>& results) {
  Scorer scorer(emit, attention);
  const View& weights = scorer.scores;
  const View slopes = emit.scratch(weights.shape());
  const View mean = emit.scratch(reduced_shape(weights, {-1}));
  for (Index item = 0; item < attention.query.dims[0]; ++item) {
    const auto of_item = [&](const View& view) { return view.selected(0, item); };
    emit.assign(weights, exp_of(scorer.masked(item) - of_item(attention.log_sum).unsqueezed(-1)));
    matmul(emit, of_item(results[2]), weights.transposed(), of_item(gradient));
    matmul(emit, slopes, of_item(gradient), of_item(attention.value).transposed());
    emit.sum({{mean, of_item(gradient) * of_item(attention.output)}});
    emit.assign(slopes, weights * (slopes - mean));
    matmul(emit, of_item(results[0]), slopes, of_item(attention.key), attention.scale);
    matmul(emit, of_item(results[1]), slopes.transposed(), of_item(attention.query), attention.scale);
  }
}

View measure_norm(Emitter& emit, const Norm& norm, double epsilon) {
  const double scale = static_cast<double>(norm.mean.elements()) / static_cast<double>(norm.input.elements());
  const View variance = statistic_for(emit, norm.input, norm.mean.shape());
  emit.sum({{norm.mean, norm.input}}, scale);
  emit.sum({{variance, power(norm.input - norm.mean, 2)}}, scale);
  emit.assign(norm.inverse_deviation, 1 / call(Function::Sqrt, variance + epsilon));
  return variance;
}

void normalize(Emitter& emit, const View& output, const Norm& norm) {
  emit.suggest(norm.weight, Buffer::Start::Near, 1);
  Formula result = (norm.input - norm.mean) * norm.inverse_deviation;
  if (norm.weight) result = result * norm.weight;
  emit.assign(output, norm.bias ? result + norm.bias : result);
}

void norm_gradient(Emitter& emit, const Norm& norm, const View& gradient, const std::array<View, 3>& results,
                   bool is_measured) {
  const auto& [of_input, of_weight, of_bias] = results;
  const Formula normal = (norm.input - norm.mean) * norm.inverse_deviation;
  Assignments sums;
  if (of_weight) sums.emplace_back(of_weight, gradient * normal);
  if (of_bias) sums.emplace_back(of_bias, gradient);
  if (!sums.empty()) emit.sum(sums);
  if (!of_input) return;
  const Formula weighted = norm.weight ? gradient * norm.weight : gradient;
  if (!is_measured) return emit.assign(of_input, weighted * norm.inverse_deviation);

  const double scale = static_cast<double>(norm.mean.elements()) / static_cast<double>(norm.input.elements());
  const View shift = statistic_for(emit, norm.input, norm.mean.shape());
  const View stretch = statistic_for(emit, norm.input, norm.mean.shape());
  // A batch norm's weight is constant over the reduced axes, so the sums above can be reused.
  if (sums.size() == 2 && norm.weight && of_weight.shape() == norm.mean.shape() &&
      of_weight.element == shift.element) {
    emit.assign({{shift, of_bias * norm.weight * scale}, {stretch, of_weight * norm.weight * scale}});
  } else {
    emit.sum({{shift, weighted}, {stretch, weighted * normal}}, scale);
  }
  emit.assign(of_input, (weighted - shift - normal * stretch) * norm.inverse_deviation);
}

View per_channel(const View& vector, const View& like) {
  if (!vector) return vector;
  Dims shape(static_cast<std::size_t>(like.rank), 1);
  shape[static_cast<std::size_t>(like.axis(1))] = like.dim(1);
  return vector.reshaped(shape);
}

}  // namespace graphopt::kernels
