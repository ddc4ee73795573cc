#include <algorithm>

#include "plan/search/graph.hpp"

namespace graphopt::plan {
namespace {

using Ids = std::vector<std::uint32_t>;
using Placing = Graph::Placing;

void make_distinct(Ids& ids) {
  std::ranges::sort(ids);
  ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
}

FlatLists flatten(std::vector<Ids> lists) {
  FlatLists flat(lists.size());
  for (std::uint32_t i = 0; i < lists.size(); ++i) {
    make_distinct(lists[i]);
    flat.set(i, lists[i]);
  }
  return flat;
}

class Lowerer {
 public:
  explicit Lowerer(Problem& problem)
      : problem_(problem),
        last_use_(problem.tensors.size(), 0),
        is_read_(problem.tensors.size()),
        gives_shape_(is_read_),
        run_of_(problem.nodes.size(), kNone) {
    graph_.placing.resize(problem.nodes.size());
    graph_.behind = FlatLists(problem.tensors.size());
  }

  Graph lower(bool with_fetches) && {
    find_uses();
    for (OpId id = 0; id < problem_.node_count(); ++id) {
      graph_.placing[id] = placing_of(id);
      graph_.placing[id] == Placing::Planned ? add_run(id) : fold(id);
    }
    graph_.runs = static_cast<ActionId>(graph_.actions.size());
    for (ValueId id = 0; id < problem_.tensors.size(); ++id) {
      if (!problem_.tensors[id].is_output) continue;
      for (const BufferId buffer : graph_.behind[id]) graph_.buffers[buffer].is_output = true;
      hold_in_place(graph_.behind[id]);
    }
    for (ActionId run = 0; run < graph_.runs; ++run) add_replay(run);
    for (BufferId buffer = 0; with_fetches && buffer < graph_.buffers.size(); ++buffer) add_fetch(buffer);
    index();
    return std::move(graph_);
  }

 private:
  void find_uses() {
    for (OpId id = 0; id < problem_.node_count(); ++id) {
      for (const Read read : problem_.nodes[id].reads) {
        last_use_[read.tensor] = id;
        is_read_[read.tensor] = true;
      }
      for (const ValueId tensor : problem_.ties[id].shapes) {
        last_use_[tensor] = id;
        gives_shape_[tensor] = true;
      }
    }
    for (const Tensor& tensor : problem_.tensors)
      largest_ = std::max(largest_, tensor.resident ? 0 : tensor.bytes);
  }

  [[nodiscard]] bool is_negligible_constant(OpId id) const {
    return problem_.ties[id].needs.empty() &&
           std::ranges::all_of(problem_.nodes[id].results, [&](ValueId result) {
             const Tensor& tensor = problem_.tensors[result];
             return problem_.is_small_constant(result) && !tensor.pinned && tensor.bytes <= largest_ / 4096;
           });
  }

  [[nodiscard]] Placing placing_of(OpId id) const {
    const Node& node = problem_.nodes[id];
    const Ties& ties = problem_.ties[id];
    if (ties.role != Ties::Role::Computes) return Placing::OnDemand;
    if (!node.replay.possible || node.is_random || node.results.empty()) return Placing::Planned;
    if (ties.after.empty() && is_negligible_constant(id)) return Placing::OnDemand;
    if (node.seconds > 0 || !ties.shapes.empty()) return Placing::Planned;

    OpId write = kNone;
    for (const Read read : node.reads) write = std::min(write, read.intact_until);
    bool is_urgent = false;  // no read of its contents is sure to come first
    for (const ValueId result : node.results) {
      const Tensor& tensor = problem_.tensors[result];
      const bool follows_base = tensor.is_view && (tensor.replayable || problem_.tensors[tensor.base].pinned);
      if (!follows_base || last_use_[result] > write || (tensor.is_output && write != kNone))
        return Placing::Planned;
      is_urgent |= gives_shape_[result] || !is_read_[result];
    }
    if (!ties.after.empty() || write == id || (is_urgent && write != kNone)) return Placing::Planned;
    return is_urgent ? Placing::WithItsOperands : Placing::OnDemand;
  }

  [[nodiscard]] Ids buffers_behind(const std::vector<Read>& reads) const {
    Ids buffers;
    for (const Read read : reads) std::ranges::copy(graph_.behind[read.tensor], std::back_inserter(buffers));
    make_distinct(buffers);
    return buffers;
  }

  void fold(OpId id) {
    const Ids buffers = buffers_behind(problem_.nodes[id].reads);
    for (const ValueId result : problem_.nodes[id].results) {
      graph_.behind.set(result, buffers);
      if (!problem_.tensors[result].is_view) graph_.reserved += problem_.tensors[result].bytes;
    }
  }

  BufferId add_buffer(std::int64_t bytes, ValueId tensor) {
    graph_.buffers.push_back({.bytes = bytes, .run = static_cast<ActionId>(graph_.actions.size())});
    tensor_of_.push_back(tensor);
    return static_cast<BufferId>(graph_.buffers.size() - 1);
  }

  // Something that will not be made again refers to these buffers, so a second copy would not free the first.
  void hold_in_place(std::span<const BufferId> buffers) {
    for (const BufferId buffer : buffers) {
      Tensor& tensor = problem_.tensors[tensor_of_[buffer]];
      tensor.replayable = tensor.copyable = false;
    }
  }

  ActionId add_action(Action action, Ids reads, Ids makes, Ids after) {
    action.allocates = action.scratch;
    for (const BufferId buffer : makes) action.allocates += graph_.buffers[buffer].bytes;
    graph_.actions.push_back(action);
    reads_.push_back(std::move(reads));
    makes_.push_back(std::move(makes));
    after_.push_back(std::move(after));
    return static_cast<ActionId>(graph_.actions.size() - 1);
  }

  void add_run(OpId id) {
    const Node& node = problem_.nodes[id];
    const Ids reads = buffers_behind(node.reads);
    Ids makes;
    for (const ValueId result : node.results) {
      Tensor& tensor = problem_.tensors[result];
      Ids behind;
      if (tensor.base != kNone) {
        const bool is_of_a_pack = problem_.tensors[tensor.base].producer == kNone && !tensor.resident;
        std::ranges::copy(is_of_a_pack ? std::span<const BufferId>(reads) : graph_.behind[tensor.base],
                          std::back_inserter(behind));
        hold_in_place(behind);
        tensor.replayable = tensor.copyable = false;
      }
      makes.push_back(add_buffer(tensor.base == kNone && !tensor.resident ? tensor.bytes : 0, result));
      behind.push_back(makes.back());
      graph_.behind.set(result, behind);
    }
    if (node.replay.state_bytes > 0) makes.push_back(add_buffer(node.replay.state_bytes, kNone));

    Ids after;
    for (const OpId earlier : problem_.ties[id].after) {
      if (run_of_[earlier] != kNone) after.push_back(run_of_[earlier]);
    }
    for (const ValueId tensor : problem_.ties[id].shapes) {
      for (const BufferId buffer : graph_.behind[tensor]) after.push_back(graph_.buffers[buffer].run);
    }
    run_of_[id] = static_cast<ActionId>(graph_.actions.size());
    add_action({{Step::Kind::Run, id}, run_of_[id], node.seconds}, reads, std::move(makes), std::move(after));
  }

  void add_replay(ActionId run) {
    const OpId id = graph_.actions[run].step.id;
    const Node::Replay& replay = problem_.nodes[id].replay;
    if (!replay.possible || std::ranges::count(replay.reads, id, &Read::intact_until) > 0) return;
    Action action{{Step::Kind::Replay, id}, run, replay.seconds, 0, replay.scratch_bytes};
    Ids reads = buffers_behind(replay.reads);
    Ids makes;
    for (const BufferId buffer : makes_[run]) {
      if (tensor_of_[buffer] == kNone) {
        reads.push_back(buffer);
      } else if (problem_.tensors[tensor_of_[buffer]].replayable) {
        makes.push_back(buffer);
      } else {
        action.scratch += graph_.buffers[buffer].bytes;
      }
    }
    if (makes.empty()) return;
    const ActionId added = add_action(action, std::move(reads), makes, {});
    for (const BufferId buffer : makes) graph_.buffers[buffer].replay = added;
    for (const Read read : replay.reads) {
      if (read.intact_until != kNone) after_[run_of_[read.intact_until]].push_back(added);
    }
  }

  void add_fetch(BufferId id) {
    Buffer& buffer = graph_.buffers[id];
    if (tensor_of_[id] == kNone || buffer.bytes == 0) return;
    const Tensor& tensor = problem_.tensors[tensor_of_[id]];
    if (tensor.copyable && !tensor.pinned)
      buffer.fetch = add_action({{Step::Kind::Fetch, tensor_of_[id]}, buffer.run}, {}, {id}, {});
  }

  void index() {
    std::vector<Ids> readers(graph_.buffers.size());
    std::vector<Ids> before(graph_.actions.size());
    for (ActionId id = 0; id < graph_.actions.size(); ++id) {
      for (const BufferId buffer : reads_[id]) readers[buffer].push_back(id);
      for (const ActionId earlier : after_[id]) before[earlier].push_back(id);
    }
    graph_.reads = flatten(std::move(reads_));
    graph_.makes = flatten(std::move(makes_));
    graph_.after = flatten(std::move(after_));
    graph_.before = flatten(std::move(before));
    graph_.readers = flatten(std::move(readers));
  }

  Problem& problem_;
  Graph graph_;
  std::vector<OpId> last_use_;  ///< By tensor, as are the next two.
  std::vector<bool> is_read_;
  std::vector<bool> gives_shape_;
  std::int64_t largest_ = 0;
  std::vector<ActionId> run_of_;
  std::vector<ValueId> tensor_of_;  ///< By buffer; kNone for a generator's state.
  std::vector<Ids> reads_;          ///< By action, as are the next two.
  std::vector<Ids> makes_;
  std::vector<Ids> after_;
};

}  // namespace

Graph lower(Problem& problem, bool with_fetches) { return Lowerer(problem).lower(with_fetches); }

}  // namespace graphopt::plan
