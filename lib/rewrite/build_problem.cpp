#include "rewrite/build_problem.hpp"

#include <utility>

#include "frameworks/prepare.hpp"
#include "ir/storages.hpp"

namespace graphopt {
namespace {

class ProblemBuilder {
 public:
  ProblemBuilder(const Program& program, OpId backward_begin, plan::Ordering ordering, const Device& device)
      : program_(program),
        device_(device),

        uses_(program.values.size()),
        is_pinned_(storages_.all.size()) {
    problem_.tensors.resize(program.values.size());
    problem_.nodes.resize(program.ops.size());
    problem_.dependencies.resize(program.ops.size());
    problem_.backward_begin = backward_begin;
    problem_.ordering = ordering;
  }

  plan::Problem build() && {
    for (const Op& op : program_.ops) op.for_each_use([&](Slot /*slot*/, ValueId value) { ++uses_[value]; });
    find_pinned_storages();
    for (ValueId value = 0; value < program_.values.size(); ++value) problem_.tensors[value].owner = value;
    for (const ValueId input : program_.inputs) {
      problem_.tensors[input] = {.bytes = program_.bytes_of(input),
                                 .owner = input,
                                 .resident = true,
                                 .pinned = true,
                                 .materialized = true};
    }
    for (OpId id = 0; id < program_.op_count(); ++id) {
      const Op& op = program_.ops[id];
      if (op.facts.effect == Effect::Input) {
        problem_.nodes[id].role = plan::Node::Role::DeclaresInput;
      } else if (op.facts.kind == OpKind::Pack) {
        problem_.nodes[id].role = plan::Node::Role::Packs;
      } else {
        add_node(id);
      }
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

  void pin(ValueId value) {
    for (const StorageId storage : storages_.of_value[value]) is_pinned_[storage] = true;
  }

  // A copy can stand in for a value only if nobody depends on the identity of its storage. A storage that is
  // written must be a plain in-place chain of the forward pass: each write yields at most one next version,
  // and no op reads an earlier version afterwards.
  void find_pinned_storages() {
    for (const Output& output : program_.outputs) pin(output.value);
    for (ValueId value = 0; value < program_.values.size(); ++value) {
      const Type::Kind kind = program_.type_of(value).kind;
      const OpId chains_end = kind == Type::Kind::Tuple ? 0 : problem_.backward_begin;
      if (program_.values[value].persistent || kind == Type::Kind::Opaque ||
          next_write(value, chains_end) != kNone)
        pin(value);
    }
    // Regions are not rewired, which matters from where an op could come after a replay.
    const OpId replays_begin = problem_.ordering == plan::Ordering::Fixed ? problem_.backward_begin : 0;
    for (OpId id = 0; id < program_.op_count(); ++id) {
      const Op& op = program_.ops[id];
      op.for_each_use([&](Slot slot, ValueId value) {
        const bool sees_a_write = op.facts.reads_contents(slot) && first_overwrite(value) < id;
        const bool is_captured = slot >= op.operands.size() && id >= replays_begin;
        const auto aliases = std::ranges::count(op.facts.views, slot, &Alias::operand);
        const bool aliases_pack = is_pack(value) && (op.facts.kind == OpKind::Unpack || aliases > 0);
        const bool forks_chain = next_write(value, id) == id && aliases > (op.facts.may_write(slot) ? 1 : 0);
        if (sees_a_write || is_captured || aliases_pack || forks_chain) pin(value);
      });
      // A replay reads these as it finds them, or reads its own result.
      std::vector<ValueId> side_inputs;
      for (const Slot slot : op.facts.statistics) side_inputs.push_back(statistic_for_replay(op, slot));
      if (op.facts.mask != kNone) side_inputs.push_back(op.results[op.facts.mask]);
      for (const ValueId value : side_inputs) {
        if (first_overwrite(value) != kNone) pin(value);
      }
    }
  }

  /// Whether the op is a tuple's only reader and takes all its members. They then own the storage, as the
  /// results of an in-place op do, and each can be dropped or offloaded alone.
  [[nodiscard]] bool consumes_tuple(const Op& op) const {
    if (op.facts.kind != OpKind::Unpack) return false;
    const plan::Tensor& tuple = problem_.tensors[op.operands[0]];
    return uses_[op.operands[0]] == 1 && tuple.producer != kNone && tuple.base == kNone && !tuple.pinned &&
           op.results.size() == program_.type_of(op.operands[0]).members.size();
  }

  void add_node(OpId id) {
    const Op& op = program_.ops[id];
    plan::Node& node = problem_.nodes[id];
    node.results = op.results;
    node.reads.reserve(op.operands.size());
    node.seconds = cost_of(program_, op, device_).seconds;
    node.scratch_bytes = op.facts.scratch_bytes;
    node.fusion = op.facts.views.empty() || !op.facts.writes.empty() ? op.facts.fusion : Fusion::Fusible;
    node.is_random = op.facts.effect == Effect::Random;
    node.replay = {.possible = obstacle_to_replay(program_, op).empty(), .seconds = node.seconds};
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
        for (const ValueId each : {member, problem_.owner(member)}) {
          plan::Tensor& tensor = problem_.tensors[each];
          tensor.saved |= id >= problem_.backward_begin && tensor.producer < problem_.backward_begin;
        }
      });
    });
    for (Slot slot = 0; slot < op.results.size(); ++slot) add_result(id, slot);
    if (op.facts.streams) put_on_link(op, node);
    if (!node.replay.possible) return;
    if (op.facts.mask != kNone) return replay_from_mask(op, id);
    if (op.facts.generator == kNone) node.replay.state_bytes = op.facts.generator_bytes;
    for (const Slot slot : op.facts.statistics)
      node.replay.scratch_bytes += op.facts.may_write(slot) ? program_.bytes_of(op.operands[slot]) : 0;
  }

  // The search adds the time for which the link is too busy. A minimum cut sees only the replay's own.
  void put_on_link(const Op& op, plan::Node& node) {
    constexpr double kExposedShare = 1.0 / 16;
    (op.facts.leaves_device() ? node.link.stored : node.link.fetched) = program_.bytes_of(op.operands[0]);
    node.replay.seconds = kExposedShare * std::exchange(node.seconds, 0);
    for (const ValueId result : op.results) problem_.tensors[result].copyable = false;
  }

  void add_result(OpId id, Slot slot) {
    const Op& op = program_.ops[id];
    const ValueId value = op.results[slot];
    const Slot viewed = op.facts.effect == Effect::Output ? 0 : op.facts.viewed_by(slot);
    plan::Tensor tensor{.producer = id, .owner = value, .is_output = program_.values[value].persistent};
    for (const StorageId storage : storages_.of_value[value]) {
      tensor.bytes += storages_.all[storage].bytes;
      tensor.resident |= storages_.all[storage].defined_at == kNone || storages_.all[storage].on_host;
      tensor.pinned |= is_pinned_[storage];
    }
    tensor.pinned |= tensor.resident || op.facts.kind == OpKind::SaveGenerator;
    if (viewed != kNone) {
      tensor.base = op.operands[viewed];
      plan::Tensor& base = problem_.tensors[tensor.base];
      const bool consumes = id < problem_.backward_begin && consumes_tuple(op);
      if (consumes) base.last_write = id;
      tensor.is_view = !op.facts.may_write(viewed) && !consumes;
      if (tensor.is_view) tensor.owner = base.owner;
    }
    if (!tensor.pinned && first_overwrite(value) != kNone)
      tensor.last_write = writers_[storages_.of_value[value][0]].back();
    tensor.replayable =
        !tensor.pinned && !op.facts.is_next_statistic(slot) && (op.facts.mask == kNone || slot == 0);
    tensor.materialized = program_.is_on_device(value) &&
                          std::ranges::count(op.facts.unreliable, slot) == 0 &&
                          (viewed == kNone || problem_.tensors[tensor.base].materialized);
    tensor.copyable = tensor.materialized && program_.type_of(value).is_tensor() && !tensor.is_view &&
                      tensor.bytes == program_.bytes_of(value);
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
  Storages storages_{program_};
  std::vector<OpId> producers_ = program_.producers();
  std::vector<std::vector<OpId>> writers_ = find_writers(program_, storages_);
  std::vector<std::uint32_t> uses_;  ///< By value.
  std::vector<bool> is_pinned_;      ///< By storage.
  plan::Problem problem_;
};

}  // namespace

std::string_view obstacle_to_replay(const Program& program, const Op& op) {
  if (!op.nested_ops.empty()) return "the op has control flow";
  switch (op.facts.effect) {
    case Effect::Unknown: return "the op's effects are unknown";
    case Effect::Collective: return "the op is a collective";
    case Effect::Ordered: return "the op may have side effects";
    case Effect::Input:
    case Effect::Output: return "the op only declares a value";
    case Effect::Random:
      if (op.facts.mask == kNone && !op.facts.replayable) return "the op is random";
      break;
    case Effect::Pure: break;
  }
  if (op.facts.kind == OpKind::Select) return "the op returns positions, which rounding could change";
  if (op.facts.leaves_device() || (op.facts.is_transfer() && !op.facts.streams))
    return "the op is a transfer";
  if (op.metadata.keep) return "the op is marked to be kept";
  for (const ValueId result : op.results) {
    if (program.values[result].persistent) return "the op's result is persistent";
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

plan::Problem build_problem(const Program& program, const Device& device, plan::Ordering ordering) {
  plan::Problem problem =
      ProblemBuilder(program, infer_phases(program).backward_begin, ordering, device).build();
  if (ordering == plan::Ordering::Free) add_dependencies(program, problem);
  return problem;
}

}  // namespace graphopt
