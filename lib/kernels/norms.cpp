// Activations, and the layers that reduce along an axis: softmax, attention and norms.

#include <algorithm>
#include <numbers>

#include "kernels/layers.hpp"

namespace graphopt::kernels {
namespace {

constexpr double kCubicWeight = 0.044715;
constexpr double kRootOfTwoOverPi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double kMinusInfinity = -HUGE_VAL;

Formula gelu_tanh(const Formula& x) {
  return call(Function::Tanh, x * (x * x * (kRootOfTwoOverPi * kCubicWeight) + kRootOfTwoOverPi));
}
Formula normal_cdf(const Formula& x) {
  return call(Function::Erf, x * (1 / std::numbers::sqrt2)) * 0.5 + 0.5;
}

/// The shift for a stable softmax: each row's maximum, or 0 if that is -inf.
View row_offsets(Emitter& emit, const View& input, Index axis) {
  const View largest = emit.scratch(reduced_shape(input, {axis}), precision_for(input.element));
  emit.emit(make_map({{largest, input}}, Reduction::Maximum));
  emit.assign(largest, choose(equal(largest, kMinusInfinity), 0, largest));
  return largest;
}

/// Attention scores are computed for one item of the batch at a time, to bound scratch memory.
View room_for_scores(Emitter& emit, const Attention& attention) {
  if (attention.query.rank != 4) fail("its query must have four axes");
  return emit.scratch({attention.query.dims[1], attention.query.dims[2], attention.key.dim(2)});
}

/// Returns a function that fills `scores` with an item's products, and returns them as masked.
auto scorer(Emitter& emit, const Attention& attention, const View& scores) {
  const View positions =
      attention.is_causal ? emit.scratch({std::max(scores.dims[1], scores.dims[2])}) : View();
  if (positions) emit.emit({Sequence{}, {positions}});
  return [&, positions](Index item) {
    matmul(emit, scores, attention.query.selected(0, item), attention.key.selected(0, item).transposed(),
           attention.scale);
    Formula result = scores;
    if (attention.mask) {
      const Dims shape{attention.query.dims[0], scores.dims[0], scores.dims[1], scores.dims[2]};
      const View mask = attention.mask.broadcast(shape).selected(0, item);
      result = mask.element == Element::Bool ? choose(mask, result, kMinusInfinity) : result + mask;
    }
    if (!positions) return result;
    const View rows = positions.sliced(0, 0, scores.dims[1]).unsqueezed(1);
    return choose(at_most(positions.sliced(0, 0, scores.dims[2]), rows), result, kMinusInfinity);
  };
}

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
  // An error in the total scales the whole row one way, so it is summed and divided by in float64.
  const View total = emit.summed(weights, reduced_shape(input, {axis}), Element::F64);
  emit.assign(total, is_safe ? choose(total, 1 / total, 0) : 1 / total);
  emit.assign(output, weights * total);
}

void softmax_gradient(Emitter& emit, const View& output, const View& softmax, const View& gradient,
                      Index axis) {
  // An error in the mean moves the whole row one way, so it is summed and subtracted in float64.
  const View mean = emit.summed(softmax * gradient, reduced_shape(softmax, {axis}), Element::F64);
  emit.assign(output, softmax * (gradient - mean));
}

LogSumExp log_sum_exp(Emitter& emit, const View& input, Index axis) {
  const View largest = row_offsets(emit, input, axis);
  const View total = emit.summed(exp_of(input - largest), largest.shape(), largest.element);
  emit.assign(total, call(Function::Log, total));
  return {largest, total};
}

void attend(Emitter& emit, const Attention& attention) {
  const View scores = room_for_scores(emit, attention);
  const auto masked_scores = scorer(emit, attention, scores);
  for (Index item = 0; item < attention.query.dims[0]; ++item) {
    emit.assign(scores, masked_scores(item));
    const View largest = row_offsets(emit, scores, -1);
    emit.assign(scores, exp_of(scores - largest));
    const View total = emit.summed(scores, largest.shape());
    const View output = attention.output.selected(0, item);
    matmul(emit, output, scores, attention.value.selected(0, item));
    emit.assign(output, choose(total, output / total, 0));
    emit.assign(attention.log_sum.selected(0, item).unsqueezed(-1),
                choose(total, call(Function::Log, total) + largest, 0));
  }
}

void attention_gradient(Emitter& emit, const Attention& attention, const View& gradient,
                        const std::array<View, 3>& results) {
  const View weights = room_for_scores(emit, attention);
  const auto masked_scores = scorer(emit, attention, weights);
  const View slopes = emit.scratch(weights.shape());
  const View mean = emit.scratch(reduced_shape(weights, {-1}));
  for (Index item = 0; item < attention.query.dims[0]; ++item) {
    const auto of_item = [&](const View& view) { return view.selected(0, item); };
    emit.assign(weights, exp_of(masked_scores(item) - of_item(attention.log_sum).unsqueezed(-1)));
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
  // An error in a statistic moves all that it normalizes the same way, so both are summed in float64.
  const View mean = emit.summed(norm.input, norm.mean.shape(), Element::F64, scale);
  const View variance = emit.summed(power(norm.input - mean, 2), norm.mean.shape(), Element::F64, scale);
  emit.assign(norm.mean, mean);
  emit.assign(norm.inverse_deviation, 1 / sqrt_of(variance + epsilon));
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
  const View shift = emit.scratch(norm.mean.shape(), precision_for(norm.input.element));
  const View stretch = emit.scratch(norm.mean.shape(), precision_for(norm.input.element));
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

Norm per_channel(Norm norm) {
  for (View* view : {&norm.weight, &norm.bias, &norm.mean, &norm.inverse_deviation})
    *view = per_channel(*view, norm.input);
  return norm;
}

}  // namespace graphopt::kernels
