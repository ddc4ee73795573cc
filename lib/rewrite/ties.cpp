#include "rewrite/ties.hpp"

#include <map>
#include <utility>

#include "analysis/storages.hpp"

namespace graphopt {
namespace {

using plan::Ties;

void follow(Ties& ties, OpId earlier) {
  if (earlier != kNone) ties.after.push_back(earlier);
}

void tie_operands(const Program& program, std::vector<Ties>& all) {
  const std::vector<OpId> producers = program.producers();
  for (OpId id = 0; id < program.op_count(); ++id) {
    const Op& op = program.ops[id];
    Ties& ties = all[id];
    if (op.facts.effect == Effect::Input) ties.role = Ties::Role::DeclaresInput;
    if (op.facts.kind == OpKind::Pack) ties.role = Ties::Role::Packs;
    op.for_each_use([&](Slot slot, ValueId value) {
      if (producers[value] == kNone) return;
      ties.needs.push_back(producers[value]);
      if (op.facts.reads_contents(slot)) return;
      const Op& producer = program.ops[producers[value]];
      if (producer.facts.kind != OpKind::Pack) return ties.shapes.push_back(value);
      producer.for_each_use([&](Slot /*slot*/, ValueId member) { ties.shapes.push_back(member); });
    });
  }
}

void tie_writes(const Program& program, std::vector<Ties>& all) {
  const Storages storages(program);
  std::vector<OpId> writer(storages.all.size(), kNone);
  std::vector<std::vector<OpId>> users(storages.all.size());  // since the last write
  for (OpId id = 0; id < program.op_count(); ++id) {
    const Op& op = program.ops[id];
    op.for_each_use([&](Slot slot, ValueId value) {
      for (const StorageId storage : storages.of_value[value]) {
        if (writer[storage] == id) continue;
        follow(all[id], writer[storage]);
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

void tie_effects(const Program& program, std::vector<Ties>& all) {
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
void tie_replayed_draws(const Program& program, std::vector<Ties>& all) {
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
void tie_unknown_ops(const Program& program, std::vector<Ties>& all) {
  OpId last = kNone;
  for (OpId id = 0; id < program.op_count(); ++id) {
    if (all[id].role != Ties::Role::Computes) continue;
    follow(all[id], last);
    if (program.ops[id].facts.effect != Effect::Unknown) continue;
    for (OpId other = last == kNone ? 0 : last + 1; other < id; ++other) follow(all[id], other);
    last = id;
  }
}

// Clones and fetches that are in the program already were put in the backward pass on purpose.
void tie_earlier_rewrites(const Program& program, OpId backward_begin, std::vector<Ties>& all) {
  const auto is_added = [](const Op& op) {
    return op.metadata.recomputed || op.facts.kind == OpKind::ToDevice;
  };
  OpId first_own = kNone;
  for (OpId id = backward_begin; id < program.op_count(); ++id) {
    const Op& op = program.ops[id];
    if (is_added(op)) {
      if (op.facts.views.empty()) follow(all[id], first_own);
    } else if (first_own == kNone && op.facts.views.empty() && !op.operands.empty() &&
               all[id].role == Ties::Role::Computes) {
      first_own = id;
    }
  }
}

}  // namespace

std::vector<Ties> find_ties(const Program& program, const Phases& phases) {
  std::vector<Ties> ties(program.ops.size());
  tie_operands(program, ties);
  tie_writes(program, ties);
  tie_effects(program, ties);
  tie_replayed_draws(program, ties);
  tie_unknown_ops(program, ties);
  tie_earlier_rewrites(program, phases.backward_begin, ties);
  return ties;
}

}  // namespace graphopt
