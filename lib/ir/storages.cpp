#include "ir/storages.hpp"

namespace graphopt {

Storages::Storages(const Program& program) : of_value(program.values.size()) {
  std::vector<StorageId> list;
  const auto allocate = [&](ValueId value, OpId defined_at, bool on_host) {
    const auto add = [&](std::int64_t bytes) {
      list.push_back(static_cast<StorageId>(all.size()));
      all.push_back({value, defined_at, bytes, on_host});
      last_read.push_back(defined_at);
    };
    const Type& type = program.sized_type_of(value);
    if (type.kind != Type::Kind::Tuple) add(program.device_bytes_of(value));
    for (const Type& member : type.members) add(member.bytes());
  };
  const auto share = [&](ValueId value) {
    list.insert(list.end(), of_value[value].begin(), of_value[value].end());
  };

  for (const ValueId input : program.inputs) {
    list.clear();
    allocate(input, kNone, false);
    of_value.set(input, list);
  }
  for (OpId id = 0; id < program.op_count(); ++id) {
    const Op& op = program.ops[id];
    if (op.facts.effect == Effect::Input) continue;
    for_each_use(op, [&](Slot slot, StorageId storage) {
      if (reads_contents(op, slot)) last_read[storage] = id;
    });
    for (Slot slot = 0; slot < op.results.size(); ++slot) {
      list.clear();
      const Slot viewed = op.facts.effect == Effect::Output ? 0 : op.facts.viewed_by(slot);
      if (op.facts.kind == OpKind::Pack) {
        op.for_each_use([&](Slot /*slot*/, ValueId member) { share(member); });
      } else if (viewed != kNone) {
        share(op.operands[viewed]);
      } else {
        allocate(op.results[slot], id, op.facts.kind == OpKind::ToHost);
      }
      if (op.facts.kind == OpKind::Unpack && list.size() == program.type_of(op.operands[0]).members.size()) {
        list = {list[op.facts.first_member + slot]};
      }
      of_value.set(op.results[slot], list);
    }
  }
}

std::vector<std::vector<OpId>> find_writers(const Program& program, const Storages& storages) {
  std::vector<std::vector<OpId>> writers(storages.all.size());
  for (OpId id = 0; id < program.op_count(); ++id) {
    storages.for_each_use(program.ops[id], [&](Slot slot, StorageId storage) {
      if (program.ops[id].facts.may_write(slot)) writers[storage].push_back(id);
    });
  }
  return writers;
}

}  // namespace graphopt
