#include "rewrite/pose.hpp"

#include "analysis/storages.hpp"
#include "frameworks/prepare.hpp"
#include "rewrite/ties.hpp"

namespace graphopt {
namespace {

class Poser {
 public:
  Poser(const Program& program, OpId backward_begin, OpId replay_end, const Device& device)
      : program_(program),
        device_(device),
        replay_end_(replay_end),
        storages_(program),
        producers_(program.producers()),
        writers_(storages_.all.size()),
        frozen_(storages_.all.size()) {
    problem_.tensors.resize(program.values.size());
    problem_.nodes.resize(program.ops.size());
    problem_.backward_begin = backward_begin;
  }

  plan::Problem pose() && {
    find_writers();
    find_frozen_storages();
    for (const ValueId input : program_.inputs) {
      problem_.tensors[input] = {
          .bytes = program_.bytes_of(input), .resident = true, .pinned = true, .tangible = true};
    }
    for (OpId id = 0; id < program_.op_count(); ++id) {
      const Op& op = program_.ops[id];
      if (op.facts.effect != Effect::Input && op.facts.kind != OpKind::Pack) add_node(id);
    }
    for (const Output& output : program_.outputs) {
      for_each_member(output.value, [&](ValueId member) { problem_.tensors[member].is_output = true; });
    }
    return std::move(problem_);
  }

 private:
  [[nodiscard]] bool is_pack(ValueId value) const {
    return producers_[value] != kNone && program_.ops[producers_[value]].facts.kind == OpKind::Pack;
  }

  // Packs are not tensors of the problem: the rewriter packs afresh wherever a member has been replaced.
  template <typename Visit>
  void for_each_member(ValueId value, const Visit& visit) const {
    if (!is_pack(value)) return visit(value);
    program_.ops[producers_[value]].for_each_use([&](Slot /*slot*/, ValueId member) { visit(member); });
  }

  void find_writers() {
    for (OpId id = 0; id < program_.op_count(); ++id) {
      const Op& op = program_.ops[id];
      op.for_each_use([&](Slot slot, ValueId value) {
        if (!op.facts.may_write(slot)) return;
        for (const StorageId storage : storages_.of_value[value]) writers_[storage].push_back(id);
      });
    }
  }

  /// The first op from `from` on that writes the value's storage, or kNone.
  [[nodiscard]] OpId next_write(ValueId value, OpId from) const {
    OpId first = kNone;
    for (const StorageId storage : storages_.of_value[value]) {
      const auto writer = std::ranges::lower_bound(writers_[storage], from);
      if (writer != writers_[storage].end()) first = std::min(first, *writer);
    }
    return first;
  }

  [[nodiscard]] OpId first_overwrite(ValueId value) const {
    return next_write(value, producers_[value] == kNone ? 0 : producers_[value] + 1);
  }

  void freeze(ValueId value) {
    for (const StorageId storage : storages_.of_value[value]) frozen_[storage] = true;
  }

  // A copy can stand in for a value only if nobody depends on the identity of its storage.
  void find_frozen_storages() {
    for (const Output& output : program_.outputs) freeze(output.value);
    for (ValueId value = 0; value < program_.values.size(); ++value) {
      if (program_.values[value].persistent || next_write(value, problem_.backward_begin) != kNone)
        freeze(value);
    }
    for (OpId id = 0; id < program_.op_count(); ++id) {
      const Op& op = program_.ops[id];
      op.for_each_use([&](Slot slot, ValueId value) {
        const bool sees_a_write = op.facts.reads_contents(slot) && first_overwrite(value) < id;
        const bool is_captured = slot >= op.operands.size() && id >= problem_.backward_begin;
        const bool aliases_pack =
            is_pack(value) && (op.facts.kind == OpKind::Unpack ||
                               std::ranges::count(op.facts.views, slot, &Alias::operand) > 0);
        if (sees_a_write || is_captured || aliases_pack) freeze(value);
      });
    }
  }

  void add_node(OpId id) {
    const Op& op = program_.ops[id];
    plan::Node& node = problem_.nodes[id];
    node.results = op.results;
    node.reads.reserve(op.operands.size());
    node.seconds = cost_of(program_, op, device_).seconds;
    node.fusion = op.facts.views.empty() || !op.facts.writes.empty() ? op.facts.fusion : Fusion::Fusible;
    node.is_random = op.facts.effect == Effect::Random;
    node.replay = {.possible = id < replay_end_ && obstacle_to_replay(program_, op).empty(),
                   .seconds = node.seconds};
    op.for_each_use([&](Slot slot, ValueId value) {
      if (!op.facts.reads_contents(slot)) {
        node.replay.possible &= next_write(value, id) == kNone;  // a write can change a shape
        return;
      }
      for_each_member(value, [&](ValueId member) {
        node.reads.push_back({member, next_write(member, id)});
        // A replay takes a statistic as it finds it.
        if (node.replay.possible)
          node.replay.reads.push_back(op.facts.is_statistic(slot)
                                          ? plan::Read{statistic_for_replay(op, slot), kNone}
                                          : node.reads.back());
        plan::Tensor& tensor = problem_.tensors[member];
        tensor.saved |= id >= problem_.backward_begin && tensor.producer < problem_.backward_begin;
      });
    });
    for (Slot slot = 0; slot < op.results.size(); ++slot) add_result(id, slot);
    if (!node.replay.possible) return;
    if (op.facts.mask != kNone) return replay_from_mask(op, id);
    if (op.facts.generator == kNone) node.replay.state_bytes = op.facts.generator_bytes;
    for (const Slot slot : op.facts.statistics)
      node.replay.scratch_bytes += op.facts.may_write(slot) ? program_.bytes_of(op.operands[slot]) : 0;
  }

  void add_result(OpId id, Slot slot) {
    const Op& op = program_.ops[id];
    const ValueId value = op.results[slot];
    const Slot viewed = op.facts.effect == Effect::Output ? 0 : op.facts.viewed_by(slot);
    plan::Tensor tensor{.producer = id, .is_output = program_.values[value].persistent};
    for (const StorageId storage : storages_.of_value[value]) {
      tensor.bytes += storages_.all[storage].bytes;
      tensor.resident |= storages_.all[storage].born == kNone || storages_.all[storage].on_host;
      tensor.pinned |= frozen_[storage];
    }
    if (viewed != kNone) {
      tensor.base = op.operands[viewed];
      tensor.is_view = !op.facts.may_write(viewed);
    }
    const Type::Kind kind = program_.type_of(value).kind;
    tensor.pinned |= tensor.resident || kind == Type::Kind::Opaque || op.facts.kind == OpKind::SaveGenerator;
    tensor.stale = first_overwrite(value) < problem_.backward_begin;
    tensor.replayable =
        !tensor.pinned && !op.facts.is_next_statistic(slot) && (op.facts.mask == kNone || slot == 0);
    tensor.tangible = program_.is_on_device(value) && std::ranges::count(op.facts.unreliable, slot) == 0 &&
                      (viewed == kNone || problem_.tensors[tensor.base].tangible);
    tensor.copyable =
        tensor.tangible && kind == Type::Kind::Tensor && (!tensor.is_view || op.facts.kind == OpKind::Unpack);
    problem_.tensors[value] = tensor;
  }

  void replay_from_mask(const Op& op, OpId id) {
    const Program replay = mask_replay(program_, op);
    plan::Node::Replay& entry = problem_.nodes[id].replay;
    const ValueId mask = op.results[op.facts.mask];
    entry.reads.push_back({mask, next_write(mask, id)});
    entry.seconds = cost_of(replay, device_).seconds;
    entry.scratch_bytes = program_.bytes_of(op.results[0]) + program_.bytes_of(mask);
  }

  const Program& program_;
  const Device& device_;
  OpId replay_end_;
  Storages storages_;
  std::vector<OpId> producers_;
  std::vector<std::vector<OpId>> writers_;  ///< By storage, in order.
  std::vector<bool> frozen_;
  plan::Problem problem_;
};

}  // namespace

std::string_view obstacle_to_replay(const Program& program, const Op& op) {
  if (!op.nested_ops.empty()) return "it has regions";
  switch (op.facts.effect) {
    case Effect::Unknown: return "nothing is known of it";
    case Effect::Collective: return "it communicates";
    case Effect::Ordered: return "it may have side effects";
    case Effect::Input:
    case Effect::Output: return "it only declares a value";
    case Effect::Random:
      if (op.facts.mask == kNone && !op.facts.replayable) return "it is random";
      break;
    case Effect::Pure: break;
  }
  if (op.facts.kind == OpKind::Select) return "it selects by comparing values";
  if (op.facts.is_transfer()) return "it is a transfer";
  if (op.metadata.keep) return "it is marked to be kept";
  for (const ValueId result : op.results) {
    if (program.values[result].persistent) return "its result is persistent";
  }
  return {};
}

ValueId statistic_for_replay(const Op& op, Slot slot) {
  const Facts& facts = op.facts;
  const auto position =
      static_cast<std::size_t>(std::ranges::find(facts.statistics, slot) - facts.statistics.begin());
  return position < facts.next_statistics.size() ? op.results[facts.next_statistics[position]]
                                                 : op.operands[slot];
}

plan::Problem pose_problem(const Program& program, const Phases& phases, const Device& device) {
  return Poser(program, phases.backward_begin, phases.backward_begin, device).pose();
}

plan::Problem pose_for_search(const Program& program, const Phases& phases, const Device& device) {
  // With no forward pass to speak of, every storage that is ever written is pinned.
  plan::Problem problem = Poser(program, 0, program.op_count(), device).pose();
  problem.backward_begin = phases.backward_begin;
  problem.ties = find_ties(program, phases);
  return problem;
}

}  // namespace graphopt
