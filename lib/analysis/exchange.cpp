#include <numeric>

#include "analysis/traffic.hpp"
#include "ir/storages.hpp"

namespace graphopt {
namespace {

/// Reaching definitions by storage, so that writes in place count. An op without facts may make its tensors
/// parts of one buffer, which is how Paddle fuses gradients, so union-find merges their storages.
class LastWriters {
 public:
  LastWriters(const Program& program, const Storages& storages)
      : parent_(storages.all.size()), writer_(parent_.size(), kNone) {
    std::iota(parent_.begin(), parent_.end(), 0);
    for (const Op& op : program.ops) {
      if (op.facts.effect != Effect::Unknown) continue;
      std::vector<StorageId> fused;
      storages.for_each_use(op, [&](Slot /*slot*/, StorageId storage) { fused.push_back(storage); });
      for (const ValueId result : op.results)
        std::ranges::copy(storages.of_value[result], std::back_inserter(fused));
      for (const StorageId storage : fused) parent_[root(storage)] = root(fused[0]);
    }
  }

  /// kNone until an op has written it.
  OpId& operator[](StorageId storage) { return writer_[root(storage)]; }

 private:
  StorageId root(StorageId storage) {
    while (parent_[storage] != storage) storage = parent_[storage] = parent_[parent_[storage]];
    return storage;
  }

  std::vector<StorageId> parent_;
  std::vector<OpId> writer_;
};

struct Node {
  std::vector<OpId> sources;  ///< For an optimizer op, only those of its gradient.
  bool reads_local = false;   ///< It reads something that may differ from rank to rank.
  bool follows_exchange = false;
  bool reaches_gradient = false;
  bool reaches_output = false;
  bool reaches_local = false;
};

std::vector<Node> build_dataflow_graph(const Program& program) {
  const Storages storages(program);
  LastWriters writers(program, storages);
  std::vector<Node> nodes(program.ops.size());
  for (OpId id = 0; id < program.op_count(); ++id) {
    const Op& op = program.ops[id];
    Node& node = nodes[id];
    node.reads_local =
        op.facts.effect == Effect::Random || (op.facts.effect == Effect::Collective && op.operands.empty());
    storages.for_each_use(op, [&](Slot slot, StorageId storage) {
      if (!reads_contents(op, slot) || (op.facts.update && slot != op.facts.update->gradient)) return;
      const Value& owner = program.values[storages.all[storage].owner];
      node.reads_local |= owner.is_input() && !owner.persistent;
      const OpId writer = writers[storage];
      if (writer == kNone || program.ops[writer].facts.update) return;
      const bool is_exchanged = program.ops[writer].facts.exchange != Exchange::None;
      node.sources.push_back(writer);
      node.reads_local |= nodes[writer].reads_local && !is_exchanged;
      node.follows_exchange |= nodes[writer].follows_exchange || is_exchanged;
    });
    storages.for_each_use(op, [&](Slot slot, StorageId storage) {
      if (op.facts.may_write(slot)) writers[storage] = id;
    });
    for (const ValueId result : op.results) {
      for (const StorageId storage : storages.of_value[result]) {
        if (storages.all[storage].defined_at == id) writers[storage] = id;
      }
    }
  }
  for (const Output& output : program.outputs) {
    for (const StorageId storage : storages.of_value[output.value]) {
      if (writers[storage] != kNone) nodes[writers[storage]].reaches_output = true;
    }
  }
  return nodes;
}

}  // namespace

GradientExchange find_gradient_exchange(const Program& program) {
  const std::vector<bool> none(program.ops.size());
  GradientExchange found{none, none, none};
  std::vector<Node> nodes = build_dataflow_graph(program);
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

bool is_compressed(const Program& program) {
  return std::ranges::any_of(program.inputs,
                             [&](ValueId input) { return program.values[input].name == kDgcCounter; });
}

std::int64_t declared_ranks(const Program& program) {
  std::int64_t ranks = 0;
  for (const Op& op : program.ops) ranks = std::max(ranks, op.facts.ranks);
  return ranks;
}

std::int64_t required_ranks(const Program& program) {
  const bool exchanges =
      std::ranges::any_of(program.ops, [](const Op& op) { return op.facts.exchange != Exchange::None; });
  return !exchanges && is_compressed(program) ? 1 : declared_ranks(program);
}

}  // namespace graphopt
