// `add_dependencies` of build_problem.hpp: the control dependencies of writes and effects.

#include <map>
#include <utility>

#include "ir/storages.hpp"
#include "rewrite/build_problem.hpp"

namespace graphopt {
namespace {

using plan::Dependencies;

void follow(Dependencies& node, OpId earlier) {
  if (earlier != kNone) node.after.push_back(earlier);
}

bool computes(const Op& op) { return op.facts.effect != Effect::Input && op.facts.kind != OpKind::Pack; }

void order_operands(const Program& program, std::vector<Dependencies>& all) {
  const std::vector<OpId> producers = program.producers();
  for (OpId id = 0; id < program.op_count(); ++id) {
    const Op& op = program.ops[id];
    Dependencies& node = all[id];
    op.for_each_use([&](Slot slot, ValueId value) {
      if (producers[value] == kNone) return;
      node.producers.push_back(producers[value]);
      if (op.facts.reads_contents(slot)) return;
      const Op& producer = program.ops[producers[value]];
      if (producer.facts.kind != OpKind::Pack) return node.shapes.push_back(value);
      producer.for_each_use([&](Slot /*slot*/, ValueId member) { node.shapes.push_back(member); });
    });
  }
}

// Orders each read after the write before it, and each write after the reads before it.
void order_writes(const Program& program, std::vector<Dependencies>& all) {
  const std::vector<OpId> producers = program.producers();
  const Storages storages(program);
  std::vector<OpId> writer(storages.all.size(), kNone);
  std::vector<std::vector<OpId>> users(storages.all.size());  // since the last write
  for (OpId id = 0; id < program.op_count(); ++id) {
    const Op& op = program.ops[id];
    op.for_each_use([&](Slot slot, ValueId value) {
      for (const StorageId storage : storages.of_value[value]) {
        if (writer[storage] == id) continue;
        const OpId producer = producers[value];
        const bool is_implied =
            producer != kNone && producer >= writer[storage] && computes(program.ops[producer]);
        if (!is_implied) follow(all[id], writer[storage]);
        if (!op.facts.may_write(slot)) {
          users[storage].push_back(id);
          continue;
        }
        for (const OpId user : std::exchange(users[storage], {})) follow(all[id], user == id ? kNone : user);
        writer[storage] = id;
      }
    });
  }
}

void order_effects(const Program& program, std::vector<Dependencies>& all) {
  OpId last_draw = kNone;
  OpId last_act = kNone;
  OpId last_output = kNone;
  for (OpId id = 0; id < program.op_count(); ++id) {
    const Facts& facts = program.ops[id].facts;
    if (facts.effect == Effect::Output) follow(all[id], std::exchange(last_output, id));
    if (facts.effect == Effect::Pure || program.ops[id].is_declaration()) continue;
    if (facts.effect != Effect::Collective && facts.generator == kNone)
      follow(all[id], std::exchange(last_draw, id));
    if (facts.effect != Effect::Random) follow(all[id], std::exchange(last_act, id));
  }
}

// A framework saves the generator's state as a part of the draw that follows, so a clone that uses the state
// cannot come before that draw.
void order_replayed_draws(const Program& program, std::vector<Dependencies>& all) {
  std::map<ValueId, OpId> draw_of;  // by saved state
  std::vector<ValueId> states;
  for (OpId id = 0; id < program.op_count(); ++id) {
    const Op& op = program.ops[id];
    if (op.facts.kind == OpKind::SaveGenerator) {
      std::ranges::copy(op.results, std::back_inserter(states));
    } else if (op.facts.generator != kNone) {
      if (const auto draw = draw_of.find(op.operands[op.facts.generator]); draw != draw_of.end())
        follow(all[id], draw->second);
    } else if (op.facts.effect == Effect::Random) {
      for (const ValueId state : std::exchange(states, {})) draw_of[state] = id;
    }
  }
}

// An op of which nothing is known stays where it is: no other op passes it.
void order_unknown_ops(const Program& program, std::vector<Dependencies>& all) {
  OpId last = kNone;
  for (OpId id = 0; id < program.op_count(); ++id) {
    if (!computes(program.ops[id])) continue;
    follow(all[id], last);
    if (program.ops[id].facts.effect != Effect::Unknown) continue;
    for (OpId other = last == kNone ? 0 : last + 1; other < id; ++other) follow(all[id], other);
    last = id;
  }
}

// What follows a boundary may run twice, so a temporary is allocated on the side on which it is written.
void order_boundary(const Program& program, std::vector<Dependencies>& all) {
  const auto found =
      std::ranges::find(program.ops, OpKind::Boundary, [](const Op& op) { return op.facts.kind; });
  if (found == program.ops.end()) return;
  const auto boundary = static_cast<OpId>(found - program.ops.begin());
  const Storages storages(program);
  const std::vector<std::vector<OpId>> writers = find_writers(program, storages);
  for (StorageId storage = 0; storage < writers.size(); ++storage) {
    const OpId defined_at = storages.all[storage].defined_at;
    if (writers[storage].empty() || defined_at == kNone) continue;
    if (defined_at > boundary) follow(all[defined_at], boundary);
    if (writers[storage].back() < boundary) follow(all[boundary], writers[storage].back());
  }
}

// A caller that runs the forward pass alone must find its inputs written, and needs its results in order to
// give their gradients. So a plan may put neither off. An op with statistics is needed for the results
// anyway.
void order_forward_effects(const Program& program, OpId backward_begin, std::vector<Dependencies>& all) {
  const Storages storages(program);
  const bool takes_gradients = std::ranges::any_of(
      program.inputs, [&](ValueId input) { return program.values[input].origin == Origin::Gradient; });
  std::vector<bool> is_awaited(program.values.size());
  for (const Output& output : program.outputs) is_awaited[output.value] = takes_gradients;
  OpId last = kNone;
  for (OpId id = 0; id < backward_begin; ++id) {
    const Op& op = program.ops[id];
    bool is_seen =
        computes(op) && std::ranges::any_of(op.results, [&](ValueId each) { return is_awaited[each]; });
    storages.for_each_use(op, [&](Slot slot, StorageId storage) {
      is_seen |= std::ranges::count(op.facts.writes, slot) > 0 && !op.facts.is_statistic(slot) &&
                 storages.all[storage].defined_at == kNone;
    });
    if (is_seen && !op.facts.streams) follow(all[id], std::exchange(last, id));
  }
  for (OpId id = backward_begin; id < program.op_count(); ++id) {
    if (computes(program.ops[id])) follow(all[id], last);
  }
}

// Clones and fetches that are in the program already were put in the backward pass on purpose.
void order_earlier_rewrites(const Program& program, OpId backward_begin, std::vector<Dependencies>& all) {
  const auto is_added = [](const Op& op) {
    return op.metadata.recomputed || (op.facts.kind == OpKind::ToDevice && !op.facts.streams);
  };
  OpId first_own = kNone;
  for (OpId id = backward_begin; id < program.op_count(); ++id) {
    const Op& op = program.ops[id];
    if (is_added(op)) {
      if (op.facts.views.empty()) follow(all[id], first_own);
    } else if (first_own == kNone && op.facts.views.empty() && !op.operands.empty() && computes(op)) {
      first_own = id;
    }
  }
}

}  // namespace

void add_dependencies(const Program& program, plan::Problem& problem) {
  std::vector<Dependencies>& all = problem.dependencies;
  order_operands(program, all);
  order_writes(program, all);
  order_effects(program, all);
  order_replayed_draws(program, all);
  order_unknown_ops(program, all);
  order_boundary(program, all);
  order_forward_effects(program, problem.backward_begin, all);
  order_earlier_rewrites(program, problem.backward_begin, all);
}

}  // namespace graphopt
