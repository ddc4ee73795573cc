// ATen's norms, and softmax.

#include "frameworks/aten/aten.hpp"
#include "frameworks/aten/tiling.hpp"
#include "ir/polynomial.hpp"

namespace graphopt::aten {
namespace {

/// On a CPU, batch norm's backward kernel allocates the input's gradient twice.
Polynomial second_gradient(const OpContext& call) {
  const ValueId gradient = call.op.operands.empty() ? kNone : call.op.operands[0];
  if (gradient == kNone) return 0;
  return elements_formula(call.program.sized_type_of(gradient)) *
         static_cast<double>(bytes_of(call.type(gradient).element));
}

/// Measures and normalizes. Statistics that are to be stored in half precision would spoil the result, so
/// they are rounded afterwards. Returns the biased variance.
View run_norm(Emitter& emit, const View& output, const Norm& stored, double epsilon) {
  Norm norm = stored;
  for (View* statistic : {&norm.mean, &norm.inverse_deviation}) {
    if (*statistic && bytes_of(statistic->element) < 4) *statistic = emit.scratch(statistic->shape());
  }
  const View variance = measure_norm(emit, norm, epsilon);
  normalize(emit, output, norm);
  if (norm.mean) emit.assign(stored.mean, norm.mean);
  emit.assign(stored.inverse_deviation, norm.inverse_deviation);
  return variance;
}

/// An operand that follows `normalized_shape`, by the slot that it has when that is fixed.
View after_shape(const Lowering& call, Slot slot) {
  return call.optional(slot + computed_sizes_in(call, "normalized_shape"));
}

void layer_norm(Lowering& call) {
  run_norm(call.emit, call.out(),
           {call.in(0), after_shape(call, 1), after_shape(call, 2), call.out(1), call.out(2)},
           call.real("eps"));
}

void layer_norm_backward(Lowering& call) {
  norm_gradient(call.emit, {call.in(1), after_shape(call, 4), {}, after_shape(call, 2), after_shape(call, 3)},
                call.in(0), {call.out(0), call.out(1), call.out(2)});
}

void rms_norm(Lowering& call) {
  run_norm(call.emit, call.out(), {call.in(0), after_shape(call, 1), {}, {}, call.out(1)},
           call.real("eps", call.in(0).element == Element::F64 ? 0x1p-52 : 0x1p-23));
}

void rms_norm_backward(Lowering& call) {
  norm_gradient(call.emit, {call.in(1), after_shape(call, 3), {}, {}, after_shape(call, 2)}, call.in(0),
                {call.out(0), call.out(1)});
}

void group_norm(Lowering& call) {
  const Groups groups{call.in(0), call.integer("group")};
  run_norm(call.emit, groups.of_tensor(call.out()),
           groups.of_norm({call.in(0), call.optional(1), call.optional(2), call.out(1), call.out(2)}),
           call.real("eps"));
}

void group_norm_backward(Lowering& call) {
  const Groups groups{call.in(1), call.integer("group")};
  norm_gradient(
      call.emit, groups.of_norm({call.in(1), call.optional(4), {}, call.in(2), call.in(3)}),
      groups.of_tensor(call.in(0)),
      {groups.of_tensor(call.out(0)), groups.of_vector(call.out(1)), groups.of_vector(call.out(2))});
}

/// The forms of batch norm agree on their first five operands and three results. A functional one returns the
/// running statistics as its last two results.
void batch_norm(Lowering& call, bool trains, bool is_functional = false) {
  const auto next_mean = static_cast<Slot>(call.op.results.size() - (is_functional ? 2 : 0));
  for (Slot slot = 1; slot < next_mean; ++slot) call.emit.assign(call.out(slot), 0);
  if (!trains) {
    normalize(call.emit, call.out(),
              per_channel({call.in(0), call.optional(1), call.optional(2), call.in(3),
                           call.inverse_deviation(call.in(4), "eps")}));
    if (is_functional)
      call.emit.assign({{call.out(next_mean), call.in(3)}, {call.out(next_mean + 1), call.in(4)}});
    return;
  }
  const Norm norm = per_channel({call.in(0), call.optional(1), call.optional(2), call.out(1), call.out(2)});
  const View variance = run_norm(call.emit, call.out(), norm, call.real("eps")).reshaped({norm.input.dim(1)});
  if (!call.optional(3)) return;
  const double count = static_cast<double>(norm.input.elements()) / static_cast<double>(norm.input.dim(1));
  const double rate = call.real("momentum");
  call.emit.assign(
      {{is_functional ? call.out(next_mean) : call.in(3), call.in(3) * (1 - rate) + call.out(1) * rate},
       {is_functional ? call.out(next_mean + 1) : call.in(4),
        call.in(4) * (1 - rate) + variance * (rate * count / (count - 1))}});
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

void batch_norm_backward(Lowering& call, bool trains) {
  const View inverse_deviation = trains ? call.in(6) : call.inverse_deviation(call.in(4), "eps");
  const Norm norm =
      per_channel({call.in(1), call.optional(2), {}, call.in(trains ? 5 : 3), inverse_deviation});
  norm_gradient(call.emit, norm, call.in(0),
                {call.out(0), per_channel(call.out(1), norm.input), per_channel(call.out(2), norm.input)},
                trains);
}

// The operands are the gradient, the direction, the length and the direction's norm.
void weight_norm_backward(Lowering& call) {
  const View direction = call.in(1);
  const View norm = along(call.in(3), direction, call.integer("dim"));
  const View overlap = call.emit.summed(call.in(0) * direction, norm.shape(), norm.element);
  call.emit.assign(call.out(1).reshaped(norm.shape()), overlap / norm);
  call.emit.assign(call.out(0), call.in(2).reshaped(norm.shape()) / norm *
                                    (call.in(0) - direction * overlap / (norm * norm)));
}

void log_softmax(Lowering& call) {
  call.emit.assign(call.out(),
                   log_sum_exp(call.emit, call.in(0), {call.integer("dim")}).subtract_from(call.in(0)));
}

void log_softmax_backward(Lowering& call) {
  log_softmax_gradient(call.emit, call.out(), call.in(1), call.in(0), call.integer("dim"));
}

}  // namespace

void add_norm_ops(OpTable& ops) {
  ops.add("native_layer_norm", {.lower = layer_norm, .tiling = tiling::layer_norm});
  ops.add("native_layer_norm_backward",
          {.lower = layer_norm_backward, .tiling = tiling::layer_norm_backward});
  ops.add("_fused_rms_norm", {.lower = rms_norm});
  ops.add("_fused_rms_norm_backward", {.lower = rms_norm_backward});
  ops.add("_weight_norm_interface_backward", {.lower = weight_norm_backward});
  ops.add("native_group_norm", {.lower = group_norm});
  ops.add("native_group_norm_backward", {.lower = group_norm_backward});

  const LoweringRule as_asked = [](C c) { batch_norm(c, c.flag("training", true)); };
  ops.add("_native_batch_norm_legit _batch_norm_with_update",
          {.facts = {.writes = {3, 4}}, .lower = as_asked});
  ops.add("_native_batch_norm_legit.no_stats", {.lower = as_asked});
  const LoweringRule functional = [](C c) { batch_norm(c, c.flag("training", true), true); };
  ops.add("_native_batch_norm_legit_functional",
          {.lower = functional, .append_for_inference = append_stored_batch_norm});
  ops.add("_batch_norm_with_update_functional", {.lower = functional});
  ops.add("_native_batch_norm_legit_no_training _batch_norm_no_update",
          {.lower = [](C c) { batch_norm(c, false); }});
  ops.add("native_batch_norm_backward",
          {.scratch = second_gradient, .lower = [](C c) { batch_norm_backward(c, c.flag("train")); }});
  ops.add("batch_norm_backward", {.lower = [](C c) { batch_norm_backward(c, c.flag("update")); }});
  ops.add("_fused_moving_avg_obs_fq_helper fused_moving_avg_obs_fake_quant",
          {.facts = {.writes = {3, 4, 5, 6}}});

  ops.add("_softmax", {.lower = [](C c) { softmax(c.emit, c.out(), c.in(0), c.integer("dim")); },
                       .tiling = tiling::along_dim()});
  ops.add("_safe_softmax", {.lower = [](C c) { softmax(c.emit, c.out(), c.in(0), c.integer("dim"), true); },
                            .tiling = tiling::along_dim()});
  ops.add("_softmax_backward_data",
          {.lower = [](C c) { softmax_gradient(c.emit, c.out(), c.in(1), c.in(0), c.integer("dim")); },
           .tiling = tiling::along_dim({{0}})});
  ops.add("_log_softmax", {.lower = log_softmax, .tiling = tiling::along_dim()});
  ops.add("_log_softmax_backward_data", {.lower = log_softmax_backward, .tiling = tiling::along_dim({{0}})});
}

}  // namespace graphopt::aten
