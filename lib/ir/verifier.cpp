#include <unordered_set>

#include "ir/program.hpp"
#include "support/error.hpp"

namespace graphopt {
namespace {

void verify_slots(const Op& op) {
  const auto operand = [&](Slot slot, std::string_view fact) {
    if (slot >= op.operands.size() || op.operands[slot] == kNone) {
      fail("the op's '{}' fact names operand {}, which it does not have", fact, slot);
    }
  };
  const auto result = [&](Slot slot, std::string_view fact) {
    if (slot >= op.results.size())
      fail("the op's '{}' fact names result {}, which it does not have", fact, slot);
  };
  const Facts& facts = op.facts;
  for (const Alias reuse : facts.reuses) {
    result(reuse.result, "reuses");
    operand(reuse.operand, "reuses");
  }
  for (const Alias view : facts.views) {
    result(view.result, "views");
    operand(view.operand, "views");
  }
  for (const Slot slot : facts.writes) operand(slot, "writes");
  for (const Slot slot : facts.shape_only) {
    operand(slot, "shape_only");
    if (std::ranges::count(facts.writes, slot) > 0 ||
        std::ranges::count(facts.views, slot, &Alias::operand) > 0) {
      fail("operand {} is needed for its shape only, yet is written or viewed", slot);
    }
  }
  for (const Slot slot : facts.statistics) {
    operand(slot, "statistics");
    if (!facts.may_write(slot) && facts.next_statistics.empty())
      fail("operand {} is a statistic, but nothing updates it", slot);
  }
  for (const Slot slot : facts.next_statistics) result(slot, "next_statistics");
  if (facts.generator != kNone) {
    operand(facts.generator, "generator");
    const bool is_last = facts.generator + 1 == op.operands.size();
    if (!is_last || !facts.replayable)
      fail("a generator state must be the last operand of a replayable random op");
  }
  if (facts.exchange != Exchange::None) {
    if (op.operands.empty() || op.operands.size() != op.results.size() ||
        std::ranges::count(op.operands, kNone) > 0)
      fail("the op needs a result for each operand");
    if (facts.ranks < 0 || facts.ranks > kNone) fail("{} is not a number of ranks", facts.ranks);
  }
  if (facts.update) {
    operand(facts.update->parameter, "update");
    operand(facts.update->gradient, "update");
  }
}

void verify_kind(const Program& program, const Op& op) {
  const Facts& facts = op.facts;
  if (facts.kind == OpKind::Pack) {
    if (op.results.size() != 1 || program.type_of(op.results[0]).kind != Type::Kind::Tuple ||
        program.type_of(op.results[0]).members.size() != op.operands.size()) {
      fail("the op's result must be one tuple with a member for each operand");
    }
    return;
  }
  if (facts.kind == OpKind::Store && (op.operands.size() != 2 || std::ranges::count(op.operands, kNone) > 0 ||
                                      !op.results.empty() || !program.values[op.operands[1]].is_input()))
    fail("the op takes a value and an input, and has no result");
  const bool needs_first = facts.is_copy() || facts.kind == OpKind::Unpack || facts.kind == OpKind::Fence ||
                           facts.kind == OpKind::OnesLike || facts.kind == OpKind::Reshape;
  if (!needs_first) return;
  if (op.operands.empty() || op.operands[0] == kNone) fail("the op needs an operand");
  if (facts.kind == OpKind::Unpack) {
    if (facts.first_member + op.results.size() > program.type_of(op.operands[0]).members.size()) {
      fail("the op takes more members than {} has", program.label(op.operands[0]));
    }
  } else if (op.results.empty()) {
    fail("the op needs a result");
  }
}

}  // namespace

void verify_structure(const Program& program) {
  const std::vector<OpId> producer = program.producers();
  std::vector<bool> defined(program.values.size());
  std::unordered_set<std::string_view> input_names;
  for (const ValueId input : program.inputs) {
    defined[input] = producer[input] == kNone;
    if (!input_names.insert(program.values[input].name).second) {
      fail("two inputs are named '{}'", program.values[input].name);
    }
  }

  for (OpId id = 0; id < program.op_count(); ++id) {
    const Op& op = program.ops[id];
    try {
      op.for_each_use([&](Slot /*slot*/, ValueId value) {
        if (!defined[value]) fail("the op reads {} before that is defined", program.label(value));
      });
      for (const ValueId result : op.results) {
        if (defined[result]) fail("the op defines {} a second time", program.label(result));
        defined[result] = true;
      }
      verify_slots(op);
      verify_kind(program, op);
    } catch (const Error& error) {
      fail("{}: {}", program.place(id), error.what());
    }
  }

  for (const Output& output : program.outputs) {
    if (output.value == kNone || !defined[output.value]) fail("output '{}' is never defined", output.name);
  }
}

}  // namespace graphopt
