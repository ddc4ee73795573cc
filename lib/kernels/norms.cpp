// Softmax and the norms.

#include "kernels/layers.hpp"

namespace graphopt::kernels {
namespace {

Formula normalized(const Norm& norm) {
  return (norm.mean ? norm.input - norm.mean : norm.input) * norm.inverse_deviation;
}

/// What turns a sum over the normalized axes into a mean.
double share_of(const Norm& norm) {
  return static_cast<double>(norm.inverse_deviation.elements()) / static_cast<double>(norm.input.elements());
}

}  // namespace

void softmax(Emitter& emit, const View& output, const View& input, Index axis, bool is_safe) {
  Formula weights = exp_of(input - row_offsets(emit, input, {axis}));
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

void log_softmax_gradient(Emitter& emit, const View& output, const View& log_softmax, const View& gradient,
                          Index axis) {
  const View total = emit.summed(gradient, reduced_shape(gradient, {axis}), precision_for(gradient.element));
  emit.assign(output, gradient - exp_of(log_softmax) * total);
}

View measure_norm(Emitter& emit, const Norm& norm, double epsilon) {
  const Dims shape = norm.inverse_deviation.shape();
  // An error in a statistic moves all that it normalizes the same way, so both are summed in float64.
  const View mean = norm.mean ? emit.summed(norm.input, shape, Element::F64, share_of(norm)) : View();
  const View variance =
      emit.summed(power(mean ? norm.input - mean : norm.input, 2), shape, Element::F64, share_of(norm));
  if (mean) emit.assign(norm.mean, mean);
  emit.assign(norm.inverse_deviation, 1 / sqrt_of(variance + epsilon));
  return variance;
}

void normalize(Emitter& emit, const View& output, const Norm& norm) {
  emit.suggest(norm.weight, kNearOne);
  const Formula result = norm.weight ? normalized(norm) * norm.weight : normalized(norm);
  emit.assign(output, norm.bias ? result + norm.bias : result);
}

void norm_gradient(Emitter& emit, const Norm& norm, const View& gradient, const std::array<View, 3>& results,
                   bool is_measured) {
  const auto& [of_input, of_weight, of_bias] = results;
  const Formula normal = normalized(norm);
  Assignments sums;
  if (of_weight) sums.emplace_back(of_weight, gradient * normal);
  if (of_bias) sums.emplace_back(of_bias, gradient);
  if (!sums.empty()) emit.sum(sums);
  if (!of_input) return;
  const Formula weighted = norm.weight ? gradient * norm.weight : gradient;
  if (!is_measured) return emit.assign(of_input, weighted * norm.inverse_deviation);

  const double scale = share_of(norm);
  const View shift = emit.scratch(norm.inverse_deviation.shape(), precision_for(norm.input.element));
  const View stretch = emit.scratch(shift.shape(), shift.element);
  // A batch norm's weight is constant over the reduced axes, so the sums above can be reused.
  if (sums.size() == 2 && norm.weight && of_weight.shape() == shift.shape() &&
      of_weight.element == shift.element) {
    emit.assign({{shift, of_bias * norm.weight * scale}, {stretch, of_weight * norm.weight * scale}});
  } else {
    emit.sum({{shift, weighted}, {stretch, weighted * normal}}, scale);
  }
  emit.assign(of_input,
              ((norm.mean ? weighted - shift : weighted) - normal * stretch) * norm.inverse_deviation);
}

View in_groups(const View& tensor, Index groups) {
  if (!tensor) return tensor;
  if (groups < 1 || tensor.dim(1) % groups != 0)
    fail("{} groups do not divide {} channels", groups, tensor.dim(1));
  Dims shape = tensor.shape();
  shape[1] /= groups;
  shape.insert(shape.begin() + 1, groups);
  return tensor.reshaped(shape);
}

View Groups::of_statistic(const View& statistic) const {
  Dims shape{like.dim(0), count};
  shape.resize(static_cast<std::size_t>(like.rank) + 1, 1);
  return statistic.reshaped(shape);
}

View per_channel(const View& vector, const View& like) { return vector ? along(vector, like, 1) : vector; }

Norm per_channel(Norm norm) {
  for (View* view : {&norm.weight, &norm.bias, &norm.mean, &norm.inverse_deviation})
    *view = per_channel(*view, norm.input);
  return norm;
}

}  // namespace graphopt::kernels
