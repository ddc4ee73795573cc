#include <optional>

#include "plan/graph.hpp"

namespace graphopt::plan {
namespace {

class Expander {
 public:
  Expander(const Problem& problem, const Graph& graph)
      : problem_(problem),
        graph_(graph),
        has_run_(problem.nodes.size()),
        version_(problem.tensors.size()),
        is_fetched_(problem.tensors.size()),
        waiting_(graph.runs),
        missing_(problem.nodes.size()) {}

  Schedule expand(const Order& order, const std::vector<std::pair<std::size_t, ValueId>>& waits) && {
    for (const ActionId id : order) {
      if (graph_.actions[id].is_fetch()) is_fetched_[graph_.actions[id].step.id] = true;
    }
    for (OpId id = 0; id < problem_.node_count(); ++id) {
      if (graph_.folding[id] == Graph::Folding::ToStart) emit({Step::Kind::Run, id});
      if (graph_.folding[id] != Graph::Folding::ToOperands) continue;
      for (const BufferId buffer : graph_.buffers_of[problem_.nodes[id].results[0]]) {
        waiting_[graph_.buffers[buffer].run].push_back(id);
        ++missing_[id];
      }
    }
    auto wait = waits.begin();
    for (std::size_t at = 0; at < order.size(); ++at) {
      for (; wait != waits.end() && wait->first == at; ++wait)
        schedule_.push_back({Step::Kind::Wait, wait->second});
      take(order[at]);
    }
    for (OpId id = 0; id < problem_.node_count(); ++id) {
      if (!has_run_[id]) provide_and_emit({Step::Kind::Run, id});
    }
    return std::move(schedule_);
  }

 private:
  void take(ActionId id) {
    const Step step = graph_.actions[id].step;
    if (step.kind == Step::Kind::Fetch) return emit(step);
    for (const OpId clone : graph_.clones[id]) provide_and_emit({Step::Kind::Replay, clone});
    if (step.kind == Step::Kind::Replay) return;
    provide_and_emit(step);
    for (const ValueId result : problem_.nodes[step.id].results) {
      if (is_fetched_[result]) schedule_.push_back({Step::Kind::Offload, result});
    }
    for (const OpId view : waiting_[id]) {
      if (--missing_[view] == 0 && !has_run_[view]) provide_and_emit({Step::Kind::Run, view});
    }
  }

  [[nodiscard]] std::optional<Step> next_prerequisite(Step step) const {
    const Node& node = problem_.nodes[step.id];
    for (const Read read : step.kind == Step::Kind::Run ? node.reads : node.replay.reads) {
      const OpId producer = problem_.tensors[read.tensor].producer;
      if (producer == kNone) continue;
      if (!has_run_[producer]) return Step{Step::Kind::Run, producer};
      const bool views_old_copy = version_[read.tensor] != version_[problem_.owner(read.tensor)];
      if (views_old_copy) return Step{Step::Kind::Replay, producer};
    }
    for (const OpId needed : problem_.dependencies[step.id].producers) {
      if (!has_run_[needed]) return Step{Step::Kind::Run, needed};
    }
    return std::nullopt;
  }

  void provide_and_emit(Step step) {
    for (pending_ = {step}; !pending_.empty();) {
      if (const auto first = next_prerequisite(pending_.back())) {
        pending_.push_back(*first);
      } else {
        emit(pending_.back());
        pending_.pop_back();
      }
    }
  }

  void emit(Step step) {
    schedule_.push_back(step);
    if (step.kind == Step::Kind::Fetch) {
      ++version_[step.id];
      return;
    }
    has_run_[step.id] = true;
    for (const ValueId result : problem_.nodes[step.id].results) {
      const Tensor& tensor = problem_.tensors[result];
      if (step.kind == Step::Kind::Run || tensor.replayable)
        version_[result] = tensor.is_view ? version_[tensor.owner] : version_[result] + 1;
    }
  }

  const Problem& problem_;
  const Graph& graph_;
  std::vector<bool> has_run_;
  std::vector<std::uint32_t> version_;  ///< By tensor: which copy of its owner is the latest, or is viewed.
  std::vector<bool> is_fetched_;
  std::vector<std::vector<OpId>> waiting_;  ///< By run: the views that are folded to their operands.
  std::vector<std::uint32_t> missing_;      ///< By node: how many of those are yet to be made.
  Schedule pending_;
  Schedule schedule_;
};

}  // namespace

Schedule expand(const Problem& problem, const Graph& graph, const Order& order,
                const std::vector<std::pair<std::size_t, ValueId>>& waits) {
  return Expander(problem, graph).expand(order, waits);
}

}  // namespace graphopt::plan
