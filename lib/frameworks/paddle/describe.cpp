// The facts of each op in a Paddle program: its record's, refined by its attributes and operands.

#include "frameworks/paddle/paddle.hpp"
#include "support/error.hpp"

namespace graphopt::paddle {
namespace {

// A custom op's kernel is free to write any operand, whatever its name says.
bool may_work_in_place(const std::string& name) {
  const OpRecord* record = framework().ops.find(name);
  if (record == nullptr) return !name.starts_with("cf.");
  if (name == "pd_op.share_data_") return false;  // `detach`
  return record->facts.effect == Effect::Unknown || !record->facts.writes.empty();
}

Facts facts_of(const OpContext& call) {
  const Op& op = call.op;
  Facts facts = call.record.facts;
  const auto absent = [&](Slot slot) { return op.operands[slot] == kNone; };
  for (auto* slots : {&facts.writes, &facts.statistics, &facts.shape_only}) slots->erase_if(absent);
  for (auto* aliases : {&facts.views, &facts.reuses})
    aliases->erase_if([&](Alias a) { return absent(a.operand); });
  // Paddle's in-place pass compares counts of elements, in which it overlooks only a dynamic first axis.
  facts.reuses.erase_if([&](Alias reuse) {
    const Integers& dims = call.program.type_of(op.operands[reuse.operand]).dims;
    return !dims.empty() && std::find(dims.begin() + 1, dims.end(), kDynamic) != dims.end();
  });
  facts.is_in_test_mode = op.get("is_test", false);
  if (!facts.statistics.empty() && uses_stored_statistics(op)) {
    facts.writes.clear();
    facts.statistics.clear();
  }
  if (call.record.refine != nullptr) call.record.refine(call, facts);
  return facts;
}

Placement placement_of(const OpContext& call, std::string_view result) {
  if (result == "seed_offset" || result == "seed_and_offset") return Placement::Host;
  const bool is_skipped = call.record.skips_result != nullptr && call.record.skips_result(call, result);
  return is_skipped ? Placement::Nowhere : Placement::Device;
}

std::string declared_name(const Program& program, OpId id) {
  for (const char* attribute : {"name", "parameter_name", "output_name", "value"}) {
    if (const auto* name = program.ops[id].find<std::string>(attribute)) return *name;
  }
  fail("{}: the op has no name", program.place(id));
}

void declare(Program& program, OpId id) {
  const Op& op = program.ops[id];
  if (op.facts.effect == Effect::Output) {
    if (op.operands.size() != 1) fail("{}: the op must have one operand", program.place(id));
    program.outputs.push_back({declared_name(program, id), op.operands[0]});
    return;
  }
  if (op.results.size() != 1) fail("{}: the op must have one result", program.place(id));
  Value& value = program.values[op.results[0]];
  value.name = declared_name(program, id);
  value.origin = value.persistent ? Origin::State : Origin::Data;
  if (op.name == "builtin.parameter") value.origin = Origin::Parameter;
  if (value.origin == Origin::Data && value.name.starts_with(kOutputGradientPrefix))
    value.origin = Origin::Gradient;
  program.inputs.push_back(op.results[0]);
}

}  // namespace

Facts undefined_op_facts(const Op& op) {
  const bool writes = op.nested_ops.empty() ? may_work_in_place(op.name)
                                            : std::ranges::any_of(op.nested_ops, may_work_in_place);
  return {.effect = writes ? Effect::Unknown : Effect::Ordered,
          .kind = op.name.ends_with("_grad") ? OpKind::Gradient : OpKind::Other};
}

bool uses_stored_statistics(const Op& op) {
  return op.get("use_global_stats", false) ||
         (op.get("is_test", false) && !op.get("trainable_statistics", false));
}

void describe(Program& program, const std::vector<OpId>& producers) {
  const OpTable& ops = framework().ops;
  program.inputs.clear();
  program.outputs.clear();
  for (OpId id = 0; id < program.op_count(); ++id) {
    Op& op = program.ops[id];
    const OpRecord* record = ops.match(op);
    if (record == nullptr) {
      op.facts = ops.find(op.name) == nullptr ? undefined_op_facts(op) : Facts{};
      continue;
    }
    const OpContext call{program, producers, op, *record};
    op.facts = facts_of(call);
    for (Slot slot = 0; record->signature && op.results.size() > 1 && slot < op.results.size(); ++slot)
      program.values[op.results[slot]].placement = placement_of(call, record->signature->results[slot]);
    if (op.is_declaration()) declare(program, id);
  }
}

}  // namespace graphopt::paddle
