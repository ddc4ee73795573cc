// Ops that compute nothing: declarations, tuples, copies and collectives.

#include "frameworks/paddle/paddle.hpp"
#include "frameworks/paddle/tiling.hpp"

namespace graphopt::paddle {
namespace {

// Storages does not follow a tuple inside a tuple, so nothing is assumed of such an op.
void refine_combine(const OpContext& call, Facts& facts) {
  for (const ValueId member : call.op.operands) {
    if (call.type(member).kind == Type::Kind::Tuple) facts = {};
  }
}

void refine_unpack(const OpContext& call, Facts& facts) {
  facts.first_member =
      static_cast<Slot>(std::clamp<std::int64_t>(call.op.get<std::int64_t>("index", 0), 0, kNone));
}

void refine_memcpy(const OpContext& call, Facts& facts) {
  const auto place = call.op.get("dst_place_type", kCopyToCpu);
  if (place != kCopyToCpu) facts.kind = place == kCopyToPinned ? OpKind::ToHost : OpKind::ToDevice;
}

void refine_collective(const OpContext& call, Facts& facts) {
  const auto reduction = call.op.get("reduce_type", kReduceBySum);
  if (reduction != kReduceBySum)
    facts.exchange = reduction == kReduceByMean ? Exchange::Mean : Exchange::None;
  if (facts.exchange == Exchange::None) return;
  facts.ranks = call.op.get<std::int64_t>("nranks", 0);
  if (const auto ring = call.op.get<std::int64_t>("ring_id", 0); ring != 0)
    facts.group = std::to_string(ring);
}

void assign_out(Lowering& call) {
  call.emit.assign(call.in(1), call.in(0));
  call.set(0, call.in(1));
}

}  // namespace

void add_builtin_ops(OpTable& ops) {
  const GradientRule identity = [](const GradientCall& call) { return std::vector{call.of_result(0)}; };
  ops.add("builtin::parameter builtin::constant", {.facts = {.effect = Effect::Input}});
  ops.add("builtin::shadow_output", {.facts = {.effect = Effect::Output}});
  ops.add("builtin::combine",
          {.facts = {.effect = Effect::Pure, .kind = OpKind::Pack}, .refine = refine_combine});
  ops.add("builtin::split builtin::slice",
          {.facts = {.effect = Effect::Pure, .kind = OpKind::Unpack}, .refine = refine_unpack});
  ops["builtin::split"].tiling = tiling::unpack;
  ops.add("assert", {.facts = {.kind = OpKind::Assert}});

  ops.add("assign", {.facts = {.kind = OpKind::Copy}, .tiling = tiling::conversion, .gradient = identity});
  ops.add("assign_out_", {.lower = assign_out, .gradient = identity});
  ops.add("share_data_",
          {.refine = [](const OpContext&, Facts& facts) { facts.writes.clear(); }});  // `detach`
  ops.add("share_data", {.lower = [](C c) { c.set(0, c.in(0)); }, .gradient = identity});
  ops.add("memcpy", {.facts = {.kind = OpKind::Copy}, .refine = refine_memcpy});
  ops.add("memcpy_d2h", {.facts = {.kind = OpKind::ToHost}});
  ops.add("memcpy_h2d", {.facts = {.kind = OpKind::ToDevice}});

  ops.add("all_gather", {.facts = {.exchange = Exchange::Gather}, .refine = refine_collective});
  ops.add("all_reduce all_reduce_ c_allreduce_sum c_allreduce_sum_",
          {.facts = {.exchange = Exchange::Sum}, .refine = refine_collective});
}

}  // namespace graphopt::paddle
