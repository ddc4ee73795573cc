#include "analysis/exchange.hpp"

#include <numeric>

#include "analysis/storages.hpp"

namespace graphopt {
namespace {

/// Follows contents from op to op through storages, so that writes in place count.
class Flow {
 public:
  explicit Flow(const Program& program)
      : storages_(program), group_(storages_.all.size()), writer_(group_.size(), kNone) {
    std::iota(group_.begin(), group_.end(), 0);
    for (const Op& op : program.ops) {
      if (op.facts.effect == Effect::Unknown) merge_storages_of(op);
    }
  }

  /// Calls `visit` with the ops that last wrote `value`.
  template <typename Visit>
  void for_each_writer(ValueId value, const Visit& visit) {
    for (const StorageId storage : storages_.of_value[value]) {
      if (const OpId writer = writer_[group_of(storage)]; writer != kNone) visit(writer);
    }
  }

  void note_writes(const Op& op, OpId id) {
    op.for_each_use([&](Slot slot, ValueId value) {
      for (const StorageId storage : storages_.of_value[value]) {
        if (op.facts.may_write(slot)) writer_[group_of(storage)] = id;
      }
    });
    for (const ValueId result : op.results) {
      for (const StorageId storage : storages_.of_value[result]) {
        if (storages_.all[storage].born == id) writer_[group_of(storage)] = id;
      }
    }
  }

  [[nodiscard]] bool is_data(const Program& program, ValueId value) const {
    return std::ranges::any_of(storages_.of_value[value], [&](StorageId storage) {
      const Value& owner = program.values[storages_.all[storage].owner];
      return owner.is_input() && !owner.persistent;
    });
  }

 private:
  StorageId group_of(StorageId storage) {
    while (group_[storage] != storage) storage = group_[storage] = group_[group_[storage]];
    return storage;
  }

  // An op without facts may make its tensors parts of one buffer, which is how Paddle fuses gradients.
  void merge_storages_of(const Op& op) {
    StorageId first = kNone;
    const auto merge = [&](ValueId value) {
      for (const StorageId storage : storages_.of_value[value]) {
        if (first == kNone) first = storage;
        group_[group_of(storage)] = group_of(first);
      }
    };
    op.for_each_use([&](Slot /*slot*/, ValueId value) { merge(value); });
    std::ranges::for_each(op.results, merge);
  }

  Storages storages_;
  std::vector<StorageId> group_;
  std::vector<OpId> writer_;  ///< By group.
};

struct Node {
  std::vector<OpId> sources;  ///< For an optimizer op, only those of its gradient.
  bool reads_local = false;   ///< It reads something that may differ from rank to rank.
  bool follows_exchange = false;
  bool reaches_gradient = false;
  bool reaches_output = false;
  bool reaches_local = false;
};

std::vector<Node> trace_forward(const Program& program) {
  Flow flow(program);
  std::vector<Node> nodes(program.ops.size());
  for (OpId id = 0; id < program.op_count(); ++id) {
    const Op& op = program.ops[id];
    Node& node = nodes[id];
    node.reads_local =
        op.facts.effect == Effect::Random || (op.facts.effect == Effect::Collective && op.operands.empty());
    op.for_each_use([&](Slot slot, ValueId value) {
      if (!reads_contents(op, slot) || (op.facts.update && slot != op.facts.update->gradient)) return;
      node.reads_local |= flow.is_data(program, value);
      flow.for_each_writer(value, [&](OpId writer) {
        const Facts& facts = program.ops[writer].facts;
        if (facts.update) return;
        node.sources.push_back(writer);
        node.reads_local |= nodes[writer].reads_local && facts.exchange == Exchange::None;
        node.follows_exchange |= nodes[writer].follows_exchange || facts.exchange != Exchange::None;
      });
    });
    flow.note_writes(op, id);
  }
  for (const Output& output : program.outputs)
    flow.for_each_writer(output.value, [&](OpId writer) { nodes[writer].reaches_output = true; });
  return nodes;
}

}  // namespace

GradientExchange find_gradient_exchange(const Program& program) {
  const std::vector<bool> none(program.ops.size());
  GradientExchange found{none, none, none};
  std::vector<Node> nodes = trace_forward(program);
  for (OpId id = program.op_count(); id-- > 0;) {
    const Facts& facts = program.ops[id].facts;
    const Node& node = nodes[id];
    for (const OpId source : node.sources) {
      nodes[source].reaches_gradient |= facts.update || node.reaches_gradient;
      nodes[source].reaches_output |= !facts.update && node.reaches_output;
      nodes[source].reaches_local |= node.reads_local || node.reaches_local;
    }
    found.feeds_update[id] =
        facts.exchange != Exchange::None && node.reaches_gradient && !node.reaches_output;
    found.averages[id] = found.feeds_update[id] && facts.exchange != Exchange::Gather && node.reads_local &&
                         !node.reaches_local;
    found.is_shared[id] = facts.update && node.follows_exchange && !node.reads_local;
  }
  return found;
}

std::int64_t declared_ranks(const Program& program) {
  std::int64_t ranks = 0;
  for (const Op& op : program.ops) ranks = std::max(ranks, op.facts.ranks);
  return ranks;
}

}  // namespace graphopt
