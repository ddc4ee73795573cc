// `with_ops_out_of_place` of comparison.hpp.

#include <set>

#include "check/comparison.hpp"
#include "formats/algebra.hpp"
#include "ir/storages.hpp"

namespace graphopt::check {
namespace {

bool has_out_of_place_form(const Op& op) {
  return !algebra::out_of_place_name(op).empty() && op.facts.effect == Effect::Pure &&
         std::ranges::equal(op.facts.writes, std::array{Slot{0}}) &&
         std::ranges::equal(op.facts.views, std::array{Alias{0, 0}});
}

/// Those of such ops whose write only their own result shows.
std::set<OpId> find_unseen_writes(const Program& program) {
  const Storages storages(program);
  const std::vector<OpId> producers = program.producers();
  std::vector<bool> is_shared(storages.all.size());  // with an op that may hold on to it
  std::vector<std::vector<OpId>> writes(storages.all.size());
  const auto note_use = [&](ValueId value) {
    for (const StorageId storage : storages.of_value[value]) {
      while (!writes[storage].empty() && writes[storage].back() > producers[value])
        writes[storage].pop_back();
    }
  };
  for (OpId id = 0; id < program.op_count(); ++id) {
    const Op& op = program.ops[id];
    if (has_out_of_place_form(op) && storages.of_value[op.operands[0]].size() == 1) {
      note_use(op.operands[0]);
      const StorageId target = storages.of_value[op.operands[0]][0];
      if (storages.all[target].defined_at != kNone && !is_shared[target]) writes[target].push_back(id);
    }
    op.for_each_use([&](Slot slot, ValueId value) {
      if (slot > 0 || !has_out_of_place_form(op)) note_use(value);
    });
    if (op.facts.effect != Effect::Pure && op.facts.effect != Effect::Random)
      storages.for_each_use(op, [&](Slot /*slot*/, StorageId storage) { is_shared[storage] = true; });
  }
  for (const Output& output : program.outputs) note_use(output.value);
  std::set<OpId> unseen;
  for (const std::vector<OpId>& ops : writes) unseen.insert(ops.begin(), ops.end());
  return unseen;
}

}  // namespace

std::optional<Program> with_ops_out_of_place(const Program& program) {
  if (std::ranges::none_of(program.ops, has_out_of_place_form)) return std::nullopt;
  Program result = program;
  for (const OpId id : find_unseen_writes(program)) {
    Op& op = result.ops[id];
    op.name = algebra::out_of_place_name(op);
    op.facts.writes.clear();
    op.facts.views.clear();
  }
  return result;
}

}  // namespace graphopt::check
