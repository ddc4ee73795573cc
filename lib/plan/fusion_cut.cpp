#include <algorithm>
#include <set>

#include "plan/cuts.hpp"
#include "plan/min_cut.hpp"

namespace graphopt::plan {
namespace {

constexpr std::uint32_t kMostDistance = 3;
constexpr std::uint32_t kFar = 100;

class FusionRules {
 public:
  FusionRules(const Problem& problem, bool aggressive)
      : problem_(problem),
        aggressive_(aggressive),
        readers_(problem.tensors.size()),
        distance_(problem.tensors.size(), kFar) {
    for (OpId id = 0; id < problem.node_count(); ++id) {
      for (const Read read : problem.nodes[id].reads) readers_[read.tensor].push_back(id);
    }
    for (OpId id = problem.node_count(); id-- > 0;) {
      std::uint32_t nearest = id < problem.backward_begin ? kFar : 0;
      for (const ValueId result : problem.nodes[id].results) nearest = std::min(nearest, distance_[result]);
      for (const Read read : problem.nodes[id].reads)
        distance_[read.tensor] = std::min(distance_[read.tensor], nearest + 1);
    }
  }

  // Favours keeping what is near the backward pass, and what has to be written to memory anyway.
  [[nodiscard]] double weight(ValueId id) const {
    const Tensor& tensor = problem_.tensors[id];
    if (tensor.resident || tensor.pinned) return 0;
    double weight = std::max(static_cast<double>(tensor.bytes), 0.1);
    for (std::uint32_t step = 0; step < distance_[id]; ++step) weight *= 1.1;
    const bool fused_away = is_fusible(tensor.producer) &&
                            std::ranges::all_of(readers_[id], [&](OpId op) { return is_fusible(op); });
    return fused_away ? 2 * weight : weight;
  }

  [[nodiscard]] bool is_read_by_backward(ValueId id) const {
    return !readers_[id].empty() && readers_[id].back() >= problem_.backward_begin;
  }

  [[nodiscard]] bool is_banned(ValueId id) const {
    const Tensor& tensor = problem_.tensors[id];
    const Node& node = problem_.nodes[tensor.producer];
    if (!node.replay.possible || !tensor.replayable || tensor.pinned || tensor.resident) return true;
    if (aggressive_) return is_unrecomputable(tensor.producer);
    if (node.fusion == Fusion::Constant || tensor.is_view) return false;
    if (node.fusion != Fusion::Fusible || distance_[id] > kMostDistance) return true;
    if (std::ranges::any_of(readers_[id],
                            [&](OpId op) { return op >= problem_.backward_begin && !is_fusible(op); }))
      return true;
    std::set<ValueId> operands;
    std::int64_t operand_bytes = 0;
    for (const Read read : node.reads) {
      if (operands.insert(read.tensor).second) operand_bytes += problem_.tensors[read.tensor].bytes;
    }
    return 4 * tensor.bytes < operand_bytes;  // a reduction
  }

  // Whether an unrecomputable op lies strictly between a tensor's producer and one of its forward readers.
  // The two can then never be fused, so the tensor is in memory anyway.
  [[nodiscard]] bool closes_fusion_loop(ValueId id) const {
    OpId last_reader = 0;
    for (const OpId reader : readers_[id]) {
      if (reader < problem_.backward_begin) last_reader = reader;
    }
    std::set<std::pair<OpId, bool>> open;  // a node, and whether the path to it is past such an op
    const auto follow = [&](OpId from, bool past) {
      for (const ValueId result : problem_.nodes[from].results) {
        for (const OpId reader : readers_[result]) {
          if (reader <= last_reader) open.emplace(reader, past);
        }
      }
    };
    follow(problem_.tensors[id].producer, false);
    while (!open.empty()) {
      const auto [node, past] = open.extract(open.begin()).value();
      if (past && std::ranges::binary_search(readers_[id], node)) return true;
      follow(node, past || is_unrecomputable(node));
    }
    return false;
  }

 private:
  [[nodiscard]] bool is_fusible(OpId id) const {
    const Node& node = problem_.nodes[id];
    return node.fusion == Fusion::Fusible || node.fusion == Fusion::Constant || node.is_random;
  }

  [[nodiscard]] bool is_unrecomputable(OpId id) const {
    return problem_.nodes[id].is_random || problem_.nodes[id].fusion == Fusion::Heavy;
  }

  const Problem& problem_;
  bool aggressive_;
  std::vector<std::vector<OpId>> readers_;
  std::vector<std::uint32_t> distance_;  ///< In ops, to the backward pass.
};

}  // namespace

// Each tensor is an edge from its entry to its exit, and cutting that edge keeps the tensor.
Decisions fusion_cut(const Problem& problem, bool aggressive) {
  const FusionRules rules(problem, aggressive);
  const auto entry = [](ValueId id) { return 2 * id; };
  const auto exit = [](ValueId id) { return 2 * id + 1; };
  Network network(2 * problem.tensors.size());
  for (OpId node = 0; node < problem.backward_begin; ++node) {
    for (const ValueId id : problem.nodes[node].results) {
      network.add_edge(entry(id), exit(id), rules.weight(id));
      for (const Read read : problem.nodes[node].reads)
        network.add_edge(exit(read.tensor), entry(id), Network::kInfinite);
      const bool in_loop = problem.nodes[node].fusion != Fusion::Constant && rules.closes_fusion_loop(id);
      if (in_loop || rules.is_banned(id)) network.add_edge(network.source(), entry(id), Network::kInfinite);
      if (in_loop || rules.is_read_by_backward(id))
        network.add_edge(exit(id), network.sink(), Network::kInfinite);
    }
  }
  const std::vector<bool> sink_side = network.sink_side();
  Decisions decisions(problem.tensors.size(), Decision::Keep);
  for (ValueId id = 0; id < decisions.size(); ++id) {
    if (sink_side[entry(id)]) decisions[id] = Decision::Recompute;
  }
  return decisions;
}

}  // namespace graphopt::plan
