// Paddle's losses.

#include "frameworks/paddle/paddle.hpp"
#include "frameworks/paddle/tiling.hpp"
#include "kernels/ctc.hpp"

namespace graphopt::paddle {
namespace {

/// For each row its class, with 0 for one that is ignored, and whether it counts.
std::pair<View, View> read_labels(Lowering& call, const View& labels, const View& scores) {
  const Dims shape = reduced_shape(scores, {call.integer("axis")});
  const View classes = call.emit.scratch(shape, Element::I64);
  const View counts = call.emit.scratch(shape, Element::Bool);
  const Formula is_ignored = equal(labels.reshaped(shape), call.real("ignore_index"));
  call.emit.assign({{classes, choose(is_ignored, 0, labels.reshaped(shape))}, {counts, 1 - is_ignored}});
  return {classes, counts};
}

void cross_entropy(Lowering& call) {
  const Index axis = call.integer("axis");
  const View scores = call.in(0);
  const bool has_softmax = call.flag("use_softmax", true);
  const LogSumExp log_sum = has_softmax ? log_sum_exp(call.emit, scores, {axis}) : LogSumExp();
  const auto log_chance = [&](const View& view) {
    return has_softmax ? log_sum.subtract_from(view) : log_of(view);
  };
  if (call.flag("soft_label")) {
    call.emit.suggest(call.in(1), kProbability);
    call.emit.sum({{call.out(1), call.in(1) * log_chance(scores)}}, -1);
  } else {
    const auto [classes, counts] = read_labels(call, call.in(1), scores);
    const View picked = call.emit.scratch(classes.shape(), scores.element);
    take_along(call.emit, picked, scores, axis, classes);
    call.emit.assign(call.out(1), choose(counts, log_chance(picked) * -1, 0));
  }
  call.emit.assign(call.out_in_place(0), has_softmax ? exp_of(log_chance(scores)) : scores);
}

void cross_entropy_grad(Lowering& call) {
  const Index axis = call.integer("axis");
  const View chances = call.in(1);
  const bool has_softmax = call.flag("use_softmax", true);
  if (call.flag("soft_label"))  // Paddle takes each row of labels to add up to 1
    return call.emit.assign(call.out_in_place(),
                            call.in(2) * (has_softmax ? chances - call.in(0) : call.in(0) / chances * -1));
  const auto [classes, counts] = read_labels(call, call.in(0), chances);
  const View slopes = call.emit.scratch(classes.shape(), chances.element);
  if (!has_softmax) take_along(call.emit, slopes, chances, axis, classes);
  call.emit.assign(slopes, choose(counts, has_softmax ? call.in(2) * -1 : call.in(2) / slopes * -1, 0));
  call.emit.assign(call.out_in_place(), has_softmax ? chances * slopes * -1 : 0);
  call.emit.scatter(call.out(), axis, classes, slopes, Reduction::Sum);
}

Labels labels_of(const Lowering& call) {
  return {call.in(1), call.optional(2), call.integer("ignore_index")};
}

void nll_loss(Lowering& call) {
  likelihood_loss(call.emit, call.out(), call.out(1), call.in(0), labels_of(call),
                  call.text("reduction") == "mean");
}

void nll_loss_grad(Lowering& call) {
  likelihood_gradient(call.emit, call.out(), labels_of(call),
                      call.text("reduction") == "mean" ? call.in(4) / call.in(3) : call.in(4));
}

Formula bce_loss(Lowering& call) {
  const auto bounded_log = [](F x) { return maximum(log_of(x), -100); };
  return (call.in(1) - 1) * bounded_log(1 - call.in(0)) - call.in(1) * bounded_log(call.in(0));
}

Formula bce_loss_grad(Lowering& call) {
  return call.in(2) * (call.in(0) - call.in(1)) / maximum((1 - call.in(0)) * call.in(0), 1e-12);
}

Formula logistic_loss(Lowering& call, bool is_gradient) {
  require(!call.flag("normalize"), "normalize");
  const View x = call.in(0);
  const View label = call.in(1);
  const Formula weight = call.optional(2) ? (call.in(2) - 1) * label + 1 : 1;
  const Formula result = is_gradient ? call.in(3) * (1 - label - sigmoid(x * -1) * weight)
                                     : (1 - label) * x - log_sigmoid(x) * weight;
  return choose(equal(label, call.real("ignore_index")), 0, result);
}

void huber_loss(Lowering& call) {
  const double delta = call.real("delta");
  const Formula residual = call.in(1) - call.in(0);
  const Formula size = magnitude(residual);
  call.emit.assign(
      {{call.out(0), choose(at_most(size, delta), size * size * 0.5, (size - delta / 2) * delta)},
       {call.out(1), residual}});
}

void huber_loss_grad(Lowering& call) {
  const Formula slope = call.in(1) * clamped(call.in(0), -call.real("delta"), call.real("delta"));
  store_gradient(call, call.out(0), slope * -1, call.in(1));
  store_gradient(call, call.out(1), slope, call.in(1));
}

// Paddle's own function reduces afterwards, with another op.
Formula kldiv_loss(Lowering& call, bool is_gradient) {
  require(call.text("reduction") == "none", "a reduction");
  const View label = call.in(1);
  if (call.flag("log_target")) return exp_of(label) * (is_gradient ? call.in(2) * -1 : label - call.in(0));
  return choose(less(0, label), label * (is_gradient ? call.in(2) * -1 : log_of(label) - call.in(0)), 0);
}

Formula label_smooth(Lowering& call) {
  const Formula prior = call.optional(1) ? Formula(call.in(1)) : 1 / static_cast<double>(call.in(0).dim(-1));
  return call.in(0) * (1 - call.real("epsilon")) + prior * call.real("epsilon");
}

void ctc(Lowering& call) {
  require(call.optional(2) && call.optional(3), "sequences without lengths");
  ctc_loss(call.emit, call.out(0), call.out(1), call.in(0),
           {call.in(1), call.in(2), call.in(3), call.integer("blank")});
}

Formula ctc_grad(Lowering& call) {
  const Formula slope = call.in(2) * call.in(3).reshaped({call.in(3).elements(), 1});
  return call.flag("norm_by_times") ? slope / call.in(1).unsqueezed(1) : slope;
}

}  // namespace

void add_loss_ops(OpTable& ops) {
  ops.add("cross_entropy_with_softmax", {.lower = cross_entropy, .tiling = tiling::along_axis});
  ops.add("cross_entropy_with_softmax_grad", {.lower = cross_entropy_grad});
  ops.add("nll_loss", {.lower = nll_loss});
  ops.add("nll_loss_grad", {.lower = nll_loss_grad});
  ops.add("bce_loss", {.lower = elementwise(bce_loss)});
  ops.add("bce_loss_grad", {.lower = elementwise(bce_loss_grad)});
  ops.add("sigmoid_cross_entropy_with_logits",
          {.lower = elementwise([](C c) { return logistic_loss(c, false); })});
  ops.add("sigmoid_cross_entropy_with_logits_grad",
          {.lower = elementwise([](C c) { return logistic_loss(c, true); })});
  ops.add("huber_loss", {.lower = huber_loss});
  ops.add("huber_loss_grad", {.lower = huber_loss_grad});
  ops.add("kldiv_loss", {.lower = elementwise([](C c) { return kldiv_loss(c, false); })});
  ops.add("kldiv_loss_grad", {.lower = elementwise([](C c) { return kldiv_loss(c, true); })});
  ops.add("warpctc", {.lower = ctc});
  ops.add("warpctc_grad", {.lower = elementwise(ctc_grad)});
  ops.add("label_smooth", {.lower = elementwise(label_smooth)});
}

}  // namespace graphopt::paddle
