#include "rewrite/in_place.hpp"

#include "frameworks/framework.hpp"
#include "frameworks/prepare.hpp"
#include "ir/storages.hpp"

namespace graphopt {
namespace {

std::string_view in_place_name(const Program& program, const Op& op) {
  if (op.facts.effect != Effect::Pure || !op.facts.writes.empty() || !op.facts.views.empty() ||
      op.results.size() != 1 || op.operands.empty() || op.operands[0] == kNone ||
      program.values[op.operands[0]].type != program.values[op.results[0]].type)
    return {};
  const OpRecord* record = framework_of(program).ops.match(op);
  return record == nullptr ? std::string_view() : record->in_place;
}

/// By storage: the last op that has it as an operand, and in which slot. The op is kNone if the storage may
/// outlive that, as an output or in the hands of an op with side effects.
std::vector<std::pair<OpId, Slot>> find_last_uses(const Program& program, const Storages& storages) {
  std::vector<std::pair<OpId, Slot>> last(storages.all.size());
  for (OpId id = 0; id < program.op_count(); ++id) {
    const Effect effect = program.ops[id].facts.effect;
    const OpId use = effect == Effect::Pure || effect == Effect::Random ? id : kNone;
    storages.for_each_use(program.ops[id], [&](Slot slot, StorageId storage) {
      last[storage] = std::max(last[storage], {use, slot});
    });
  }
  for (const Output& output : program.outputs) {
    for (const StorageId storage : storages.of_value[output.value]) last[storage].first = kNone;
  }
  return last;
}

}  // namespace

std::optional<Program> write_in_place(const Program& program) {
  std::vector<OpId> chosen;
  for (OpId id = 0; id < program.op_count(); ++id) {
    if (!in_place_name(program, program.ops[id]).empty()) chosen.push_back(id);
  }
  if (chosen.empty()) return std::nullopt;

  const Storages storages(program);
  const std::vector<std::pair<OpId, Slot>> last_uses = find_last_uses(program, storages);
  std::erase_if(chosen, [&](OpId id) {
    const ValueId base = program.ops[id].operands[0];
    if (storages.of_value[base].size() != 1 || !program.is_on_device(base)) return true;
    const StorageId storage = storages.of_value[base][0];
    return storages.all[storage].owner != base || storages.all[storage].defined_at == kNone ||
           last_uses[storage] != std::pair(id, Slot{0});
  });
  if (chosen.empty()) return std::nullopt;

  Program result = program;
  for (const OpId id : chosen) {
    Op& op = result.ops[id];
    op.name = in_place_name(program, op);
    op.facts.writes = {0};
    op.facts.views = {{0, 0}};
  }
  prepare(result);
  return result;
}

}  // namespace graphopt
