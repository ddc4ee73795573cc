#include "kernels/layers.hpp"

namespace graphopt::kernels {
namespace {

/// For each label its class, with 0 for one that is ignored, and its weight in the loss.
std::pair<View, View> classes_and_weights(Emitter& emit, const Labels& labels, Element element) {
  const Formula is_ignored = equal(labels.classes, static_cast<double>(labels.ignored));
  const View classes =
      emit.computed(choose(is_ignored, 0, labels.classes), labels.classes.shape(), Element::I64);
  const View weights =
      emit.scratch(classes.shape(), labels.weights ? labels.weights.element : precision_for(element));
  if (labels.weights) take(emit, weights, labels.weights, 0, classes);
  emit.assign(weights, choose(is_ignored, 0, labels.weights ? Formula(weights) : Formula(1)));
  return {classes.unsqueezed(1), weights};
}

}  // namespace

void likelihood_loss(Emitter& emit, const View& loss, const View& total_weight, const View& scores,
                     const Labels& labels, bool takes_mean) {
  const auto [classes, weights] = classes_and_weights(emit, labels, scores.element);
  const View picked = emit.scratch(weights.shape(), scores.element);
  take_along(emit, picked.unsqueezed(1), scores, 1, classes);
  const Formula losses = choose(weights, picked * weights * -1, 0);
  const View sum = emit.scratch({}, precision_for(scores.element));
  const View count = emit.scratch({}, sum.element);
  emit.sum({{sum, losses}, {count, weights}});
  emit.assign(total_weight, count);
  emit.assign(loss, loss.rank > 0 ? losses : (takes_mean ? sum / count : sum));
}

void likelihood_gradient(Emitter& emit, const View& of_scores, const Labels& labels, F slope) {
  const auto [classes, weights] = classes_and_weights(emit, labels, of_scores.element);
  const View slopes =
      emit.computed(choose(weights, slope * weights * -1, 0), weights.shape(), of_scores.element);
  emit.assign(of_scores, 0);
  emit.scatter(of_scores, 1, classes, slopes.unsqueezed(1), Reduction::None);
}

}  // namespace graphopt::kernels
