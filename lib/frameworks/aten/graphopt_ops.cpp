// graphopt's own ops: transfers, optimizers and collectives, with PyTorch's collectives beside them.

#include "frameworks/aten/aten.hpp"

namespace graphopt::aten {
namespace {

/// An op whose facts a file need not declare, and cannot change.
OpRecord built_in(OpKind kind, Effect effect = Effect::Pure) {
  return {.facts = {.effect = effect, .kind = kind}, .refine = [](const OpContext& call, Facts& facts) {
            facts = call.record.facts;
            facts.needs_wait = facts.is_transfer() && call.op.get("overlap", false);
          }};
}

OpRecord streaming(OpKind kind) {
  OpRecord record = built_in(kind);
  record.facts.streams = true;
  if (kind == OpKind::Store) record.facts.writes = {1};
  return record;
}

void refine_collective(const OpContext& call, Facts& facts) {
  const auto reduction = call.op.get<std::string>("reduce_op", "sum");
  if (facts.effect != Effect::Collective || (reduction != "sum" && reduction != "avg")) return;
  facts.exchange = reduction == "avg" ? Exchange::Mean : call.record.facts.exchange;
  facts.ranks = call.op.get<std::int64_t>("group_size", 0);
  const auto group = call.op.get<std::string>("group_name", "");
  facts.group = group == "0" ? "" : group;  // PyTorch's name for the default group
}

OpRecord collective(Exchange exchange) {
  return {.facts = {.effect = Effect::Collective, .exchange = exchange}, .refine = refine_collective};
}

// The operands of SGD are the parameter, the gradient, the rate and the velocity.
void sgd(Lowering& call) {
  descend(call.emit, {call.in(0), call.in(1), call.in(2), call.optional(3), call.real("momentum", 0),
                      call.flag("nesterov"), call.real("weight_decay", 0)});
}

void append_plain_sgd(Builder& builder, const Op& op, ValueId direction, ValueId velocity) {
  if (velocity != kNone) TensorBuilder(builder).store(op.operands[3], velocity);
  append(builder, {.name = op.name, .operands = {op.operands[0], direction, op.operands[2], kNone}});
}

void read_sgd(const OpContext& call, OptimizerStep& step) {
  const Op& op = call.op;
  if (op.operands.size() != 4 || !op.results.empty()) {
    step.obstacle = kForeignOptimizer;
    return;
  }
  // Also without momentum, since weight decay still has to pass through the residual.
  step.rule = OptimizerStep::Rule::Momentum;
  step.velocity = op.operands[3];
  step.momentum = op.get("momentum", 0.0);
  step.nesterov = op.get("nesterov", false);
  step.l2_decay = op.get("weight_decay", 0.0);
  step.descend = append_plain_sgd;
}

void adam(Lowering& call) {
  const AttributeList betas = call.items("betas");
  if (betas.size() != 2) fail("the op needs two betas");
  Adam step{call.in(0),      call.in(1), call.in(2),
            call.in(3),      call.in(4), {betas[0].real().value_or(NAN), betas[1].real().value_or(NAN)},
            call.real("eps")};
  (call.flag("decoupled_weight_decay") ? step.decoupled_decay : step.decay) = call.real("weight_decay");
  call.emit.suggest(call.in(5), {0, 0});
  call.emit.assign(call.in(5), call.in(5) + 1);
  const View count = call.emit.contiguous(call.in(5), Element::F64);
  descend(call.emit, step, {power(step.betas[0], count), power(step.betas[1], count)});
}

// It runs as if the caller's loss were the sum of the results.
void boundary(Lowering& call) {
  for (Slot slot = 0; slot < call.op.results.size(); ++slot) call.emit.assign(call.out(slot), 1);
}

void add_up(Lowering& call) {
  call.emit.assign(call.out(), 0);
  add_at(call.emit, call.out(), call.in(0), call.padded(1));
}

}  // namespace

void add_graphopt_ops(OpTable& ops) {
  ops.add("graphopt::copy", built_in(OpKind::Copy));
  ops.add("graphopt::to_host", built_in(OpKind::ToHost));
  ops.add("graphopt::to_device", built_in(OpKind::ToDevice));
  ops.add("graphopt::fetch", streaming(OpKind::ToDevice));
  ops.add("graphopt::store", streaming(OpKind::Store));
  ops.add("graphopt::wait", built_in(OpKind::Wait));
  ops.add("graphopt::save_generator", built_in(OpKind::SaveGenerator, Effect::Ordered));
  ops.add("graphopt::boundary",
          {.refine = [](const OpContext& /*call*/, Facts& facts) { facts.kind = OpKind::Boundary; },
           .lower = boundary});
  ops.add("graphopt::integers",
          {.length_role = LengthRole::Table, .lower = [](C c) { c.set_integers(c.integers("values")); }});
  ops.add("graphopt::with_part", {.in_place = "graphopt.with_part_.default"});
  ops.add("graphopt::with_part_", {.facts = {.views = {{0, 0}}, .writes = {0}}});
  ops.add("graphopt::add_up", {.lower = add_up, .takes_padding = true});

  ops.add("graphopt::sgd",
          {.facts = {.writes = {0, 3}, .update = Update{0, 1}}, .lower = sgd, .read_step = read_sgd});
  ops.add("graphopt::adam", {.facts = {.writes = {0, 3, 4, 5}, .update = Update{0, 1}},
                             .lower = adam,
                             .read_step = [](const OpContext& /*call*/, OptimizerStep& /*step*/) {}});

  ops.add("graphopt::all_gather _c10d_functional::all_gather_into_tensor", collective(Exchange::Gather));
  ops.add(
      "graphopt::all_reduce _c10d_functional::all_reduce _c10d_functional::all_reduce_ "
      "_c10d_functional::all_reduce_coalesced _c10d_functional::all_reduce_coalesced_",
      collective(Exchange::Sum));
}

}  // namespace graphopt::aten
