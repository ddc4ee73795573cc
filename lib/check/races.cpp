#include <fmt/format.h>

#include "check/comparison.hpp"
#include "ir/storages.hpp"

namespace graphopt::check {

std::string find_race(const Program& program) {
  if (std::ranges::none_of(program.ops, [](const Op& op) { return op.facts.needs_wait; })) return {};
  const Storages storages(program);
  std::vector<OpId> transfer_of(storages.all.size(), kNone);  // by storage, while it is under way
  std::string race;
  for (OpId id = 0; id < program.op_count() && race.empty(); ++id) {
    const Op& op = program.ops[id];
    op.for_each_use([&](Slot slot, ValueId value) {
      for (const StorageId storage : storages.of_value[value]) {
        OpId& transfer = transfer_of[storage];
        if (op.facts.kind == OpKind::Wait) transfer = kNone;
        if (transfer == kNone || !reads_contents(op, slot)) continue;
        if (op.facts.may_write(slot) || program.ops[transfer].facts.kind == OpKind::ToDevice)
          race = fmt::format("{} uses {} before any wait for {}", program.place(id), program.label(value),
                             program.place(transfer));
      }
    });
    if (!op.facts.needs_wait) continue;
    const ValueId on_device = op.facts.leaves_device() ? op.operands[0] : op.results[0];
    for (const StorageId storage : storages.of_value[on_device]) transfer_of[storage] = id;
  }
  const OpId pending = transfer_of.empty() ? kNone : std::ranges::min(transfer_of);
  if (!race.empty() || pending == kNone) return race;
  return fmt::format("nothing waits for {}, so its memory may be reused while it runs",
                     program.place(pending));
}

}  // namespace graphopt::check
