// Paddle's optimizer ops.

#include "frameworks/paddle/paddle.hpp"

namespace graphopt::paddle {
namespace {

/// Runs `update` on the full-precision copy of the parameter if there is one, and passes written operands on.
void optimize(Lowering& call, Slot master, const std::function<void(const View&)>& update) {
  const bool has_master = call.flag("multi_precision") && call.optional(master);
  update(call.in(has_master ? master : 0));
  if (has_master) call.emit.assign(call.in(0), call.in(master));
  for (const Alias view : call.op.facts.views) call.set(view.result, call.in(view.operand));
}

View one_number(const Lowering& call, Slot slot) { return call.in(slot).reshaped({}); }

void sgd(Lowering& call) {
  optimize(call, 3, [&](const View& parameter) {
    descend(call.emit, Momentum{parameter, call.in(2), one_number(call, 1)});
  });
}

void momentum(Lowering& call) {
  const double decay =
      call.text("regularization_method") == "l2_decay" ? call.real("regularization_coeff") : 0;
  optimize(call, 4, [&](const View& parameter) {
    descend(call.emit, {parameter, call.in(1), one_number(call, 3), call.in(2), call.real("mu"),
                        call.flag("use_nesterov"), decay, call.real("rescale_grad", 1)});
  });
}

void adam(Lowering& call) {
  require(!call.flag("amsgrad") && !call.optional(9), "amsgrad, or an update that may be skipped");
  optimize(call, 8, [&](const View& parameter) {
    Adam step{parameter, call.in(1), one_number(call, 2), call.in(3), call.in(4)};
    step.betas = {call.number(10), call.number(11)};
    step.epsilon = call.number(12);
    step.decoupled_decay = call.flag("with_decay") ? call.real("coeff") : 0;
    step.rate_scale = call.real("lr_ratio", 1);
    descend(call.emit, step, {one_number(call, 6), one_number(call, 7)});
    for (const Slot i : {0U, 1U}) {
      call.emit.suggest(call.in(6 + i), {step.betas.at(i), step.betas.at(i)});
      if (!call.flag("use_global_beta_pow"))
        call.emit.assign(call.in(6 + i), call.in(6 + i) * step.betas.at(i));
    }
  });
}

/// The rate in `slot`. Made-up state starts afresh.
Formula rate_of(Lowering& call, Slot slot, std::initializer_list<Slot> state) {
  for (const Slot each : state) call.emit.suggest(call.optional(each), {0, 0});
  call.emit.suggest(call.in(slot), {1e-3, 1e-3});
  return one_number(call, slot);
}

Formula running_mean(const View& mean, F value, double decay) { return mean * decay + value * (1 - decay); }

void adagrad(Lowering& call) {
  optimize(call, 4, [&](const View& parameter) {
    const Formula squares = call.in(2) + power(call.in(1), 2);
    const Formula step = rate_of(call, 3, {2}) * call.in(1) / (sqrt_of(squares) + call.real("epsilon"));
    call.emit.assign({{parameter, parameter - step}, {call.in(2), squares}});
  });
}

void adadelta(Lowering& call) {
  optimize(call, 5, [&](const View& parameter) {
    const double epsilon = call.real("epsilon");
    const Formula squares = running_mean(call.in(2), power(call.in(1), 2), call.real("rho"));
    const Formula step = sqrt_of(call.in(3) + epsilon) / sqrt_of(squares + epsilon) * call.in(1);
    call.emit.assign({{parameter, parameter - rate_of(call, 4, {2, 3}) * step},
                      {call.in(2), squares},
                      {call.in(3), running_mean(call.in(3), step * step, call.real("rho"))}});
  });
}

void rmsprop(Lowering& call) {
  optimize(call, 6, [&](const View& parameter) {
    const View gradient = call.in(2);
    const bool is_centered = call.flag("centered");
    if (is_centered) call.emit.assign(call.in(5), running_mean(call.in(5), gradient, call.real("decay")));
    const Formula squares = running_mean(call.in(1), power(gradient, 2), call.real("decay"));
    const Formula variance = is_centered ? squares - power(call.in(5), 2) : squares;
    const Formula step = call.in(3) * call.real("momentum") +
                         rate_of(call, 4, {1, 3, 5}) * gradient / sqrt_of(variance + call.real("epsilon"));
    call.emit.assign({{parameter, parameter - step}, {call.in(1), squares}, {call.in(3), step}});
  });
}

void adamax(Lowering& call) {
  optimize(call, 6, [&](const View& parameter) {
    call.emit.suggest(call.in(5), {call.real("beta1"), call.real("beta1")});
    const Formula mean = running_mean(call.in(3), call.in(1), call.real("beta1"));
    const Formula largest =
        maximum(magnitude(call.in(1)), call.in(4) * call.real("beta2") + call.real("epsilon"));
    const Formula step = rate_of(call, 2, {3, 4}) / (1 - one_number(call, 5)) * mean / largest;
    call.emit.assign({{parameter, parameter - step}, {call.in(3), mean}, {call.in(4), largest}});
  });
}

// Adam's step, scaled to the length of the parameter.
void lamb(Lowering& call) {
  require(!call.optional(8), "an update that may be skipped");
  optimize(call, 7, [&](const View& parameter) {
    Emitter& emit = call.emit;
    const std::array betas{call.real("beta1"), call.real("beta2")};
    emit.assign({{call.in(3), running_mean(call.in(3), call.in(1), betas[0])},
                 {call.in(4), running_mean(call.in(4), power(call.in(1), 2), betas[1])}});
    const Formula spread = sqrt_of(call.in(4) / (1 - one_number(call, 6))) + call.real("epsilon");
    const View step =
        emit.computed(call.in(3) / (1 - one_number(call, 5)) / spread + parameter * call.real("weight_decay"),
                      parameter.shape());
    const View own = emit.summed(power(parameter, 2), {});
    const View moved = emit.summed(power(step, 2), {});
    const bool adapts = call.real("weight_decay") > 0 || call.flag("always_adapt");
    const Formula trust = adapts ? choose(is_true(own) * is_true(moved), sqrt_of(own / moved), 1) : 1;
    emit.assign(parameter, parameter - rate_of(call, 2, {3, 4}) * trust * step);
    for (const Slot i : {0U, 1U}) {
      emit.suggest(call.in(5 + i), {betas.at(i), betas.at(i)});
      emit.assign(call.in(5 + i), call.in(5 + i) * betas.at(i));
    }
  });
}

// Paddle adds weight decay that the optimizer op cannot apply as add_n(gradient, scale(w or sign(w))).
std::optional<Use> use_before_decay(const OpContext& call, const OptimizerStep& step) {
  const auto through = [&](ValueId value, std::string_view name, Slot slot) {
    const Op* op = call.producer(value);
    return op != nullptr && op->name == name && slot < op->operands.size() ? op->operands[slot] : kNone;
  };
  const ValueId pair = through(step.gradient, "pd_op.add_n", 0);
  const ValueId decayed = through(through(pair, "builtin.combine", 1), "pd_op.scale", 0);
  if (decayed != step.parameter && through(decayed, "pd_op.sign", 0) != step.parameter) return std::nullopt;
  return Use{call.producers[pair], 0};
}

void read_sgd(const OpContext& call, OptimizerStep& step) {
  read_any_optimizer(call, step);
  step.rule = OptimizerStep::Rule::Sgd;
}

// The operands of `momentum_` are the parameter, the gradient, the velocity, the rate and the master copy.
void append_plain_sgd(Builder& builder, const Op& op, ValueId direction, ValueId velocity) {
  append(builder,
         {.name = "pd_op.assign_out_", .operands = {velocity, op.operands[2]}, .results = {op.results[1]}});
  append(builder, {.name = "pd_op.sgd_",
                   .operands = {op.operands[0], op.operands[3], direction, op.operands[4]},
                   .results = {op.results[0], op.results[2]},
                   .attributes = {pir::boolean("multi_precision", op.get("multi_precision", false))}});
}

void read_momentum(const OpContext& call, OptimizerStep& step) {
  const Op& op = call.op;
  read_any_optimizer(call, step);
  step.rule = OptimizerStep::Rule::Momentum;
  step.velocity = call.operand("velocity");
  if (step.velocity == kNone) step.obstacle = "the op's Momentum op has no velocity";
  step.momentum = op.get("mu", 0.0);
  step.nesterov = op.get("use_nesterov", false);
  step.gradient_scale = op.get("rescale_grad", 1.0);
  if (op.get<std::string>("regularization_method", "") == "l2_decay")
    step.l2_decay = op.get("regularization_coeff", 0.0);
  step.descend = append_plain_sgd;
}

}  // namespace

void read_any_optimizer(const OpContext& call, OptimizerStep& step) {
  step.master = call.operand("master_param");
  step.before_decay = use_before_decay(call, step).value_or(step.before_decay);
  const ValueId unregularized = call.program.ops[step.before_decay.op].operands[step.before_decay.slot];
  if (const Op* source = call.producer(unregularized);
      source != nullptr && source->name == "pd_op.clip_by_norm") {
    step.clipping = call.producers[unregularized];
    step.scale_clipping = [](Op& op, double factor) {
      op.set(pir::float32("max_norm", op.get("max_norm", 0.0) * factor));
    };
  }
  if (call.operand("skip_update") != kNone) step.skip = call.record.signature->operand("skip_update");
  if (!call.op.metadata.mesh.empty()) step.obstacle = "the op is on a process mesh";
}

void add_optimizer_ops(OpTable& ops) {
  ops.add("sgd_", {.lower = sgd, .read_step = read_sgd});
  ops.add("momentum_", {.lower = momentum, .read_step = read_momentum});
  ops.add("adam_ adamw_", {.lower = adam});
  ops.add("adagrad_", {.lower = adagrad});
  ops.add("adadelta_", {.lower = adadelta});
  ops.add("rmsprop_", {.lower = rmsprop});
  ops.add("adamax_", {.lower = adamax});
  ops.add("lamb_", {.lower = lamb});
}

}  // namespace graphopt::paddle
