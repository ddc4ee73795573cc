#include <algorithm>
#include <set>

#include "plan/graph.hpp"
#include "support/assert.hpp"

namespace graphopt::plan {
namespace {

using Ids = std::vector<std::uint32_t>;
using Folding = Graph::Folding;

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

class GraphBuilder {
 public:
  explicit GraphBuilder(Problem& problem)
      : problem_(problem),
        last_use_(problem.tensors.size(), 0),
        chain_length_(last_use_),
        is_read_(problem.tensors.size()),
        gives_shape_(is_read_),
        run_of_(problem.nodes.size(), kNone) {
    graph_.buffers_of = FlatLists(problem.tensors.size());
  }

  Graph build(bool with_fetches) && {
    find_uses();
    for (OpId id = 0; id < problem_.node_count(); ++id) {
      graph_.folding.push_back(problem_.ordering == Ordering::Free ? folding_of(id) : Folding::None);
      graph_.folding[id] == Folding::None ? add_run(id) : fold(id);
    }
    graph_.runs = static_cast<ActionId>(graph_.actions.size());
    for (ValueId id = 0; id < problem_.tensors.size(); ++id) {
      if (!problem_.tensors[id].is_output) continue;
      for (const BufferId buffer : graph_.buffers_of[id]) graph_.buffers[buffer].is_output = true;
      forbid_copies(graph_.buffers_of[id]);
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
      for (const ValueId tensor : problem_.dependencies[id].shapes) {
        last_use_[tensor] = id;
        gives_shape_[tensor] = true;
      }
      for (const ValueId result : problem_.nodes[id].results) {
        const Tensor& tensor = problem_.tensors[result];
        if (tensor.base != kNone) chain_length_[result] = chain_length_[tensor.base] + 1;
        if (!tensor.resident) largest_ = std::max(largest_, tensor.bytes);
      }
    }
  }

  [[nodiscard]] bool is_negligible_constant(OpId id) const {
    return problem_.dependencies[id].producers.empty() &&
           std::ranges::all_of(problem_.nodes[id].results, [&](ValueId result) {
             const Tensor& tensor = problem_.tensors[result];
             return problem_.is_small_constant(result) && !tensor.pinned && !tensor.overwritten() &&
                    tensor.bytes <= largest_ / 4096;
           });
  }

  /// Whether the node only makes views, and can make them again whenever their base has been remade.
  /// Its other operands, such as a shape, then stay live with the views, so they must be small.
  [[nodiscard]] bool follows_base(const Node& node) const {
    return node.replay.possible && !node.is_random && std::ranges::all_of(node.results, [&](ValueId result) {
             const Tensor& view = problem_.tensors[result];
             return view.is_view && (view.replayable || problem_.tensors[view.base].pinned) &&
                    std::ranges::all_of(node.reads, [&](Read read) {
                      const Tensor& operand = problem_.tensors[read.tensor];
                      const bool is_free_to_hold =
                          operand.resident || operand.bytes <= kSmallBytes || operand.owner == view.owner;
                      return read.tensor == view.base || (read.intact_until == kNone && is_free_to_hold);
                    });
           });
  }

  [[nodiscard]] Folding folding_of(OpId id) const {
    const Node& node = problem_.nodes[id];
    const Dependencies& dependencies = problem_.dependencies[id];
    if (node.role != Node::Role::Computes)
      return node.role == Node::Role::Packs ? Folding::ToFirstUse : Folding::ToStart;
    if (!node.replay.possible || node.is_random || node.results.empty() || !dependencies.after.empty())
      return Folding::None;
    if (is_negligible_constant(id)) return Folding::ToFirstUse;
    if (node.seconds > 0 || !dependencies.shapes.empty() || !follows_base(node)) return Folding::None;

    OpId write = kNone;
    for (const Read read : node.reads) write = std::min(write, read.intact_until);
    bool is_urgent = false;  // its first use may come when its base is no longer in memory
    for (const ValueId result : node.results) {
      if (last_use_[result] > write || (problem_.tensors[result].is_output && write != kNone))
        return Folding::None;
      is_urgent |= gives_shape_[result] || !is_read_[result];
    }
    if (write == id || (is_urgent && write != kNone)) return Folding::None;
    return is_urgent ? Folding::ToOperands : Folding::ToFirstUse;
  }

  [[nodiscard]] Ids buffers_of(const std::vector<Read>& reads) const {
    Ids buffers;
    for (const Read read : reads)
      std::ranges::copy(graph_.buffers_of[read.tensor], std::back_inserter(buffers));
    make_distinct(buffers);
    return buffers;
  }

  void fold(OpId id) {
    const Ids buffers = buffers_of(problem_.nodes[id].reads);
    for (const ValueId result : problem_.nodes[id].results) {
      graph_.buffers_of.set(result, buffers);
      if (!problem_.tensors[result].is_view) graph_.reserved += problem_.tensors[result].bytes;
    }
  }

  BufferId add_buffer(std::int64_t bytes, ValueId tensor) {
    graph_.buffers.push_back({bytes, tensor, static_cast<ActionId>(graph_.actions.size())});
    return static_cast<BufferId>(graph_.buffers.size() - 1);
  }

  // Something that will not be made again refers to these buffers, so a second copy would not free the first.
  void forbid_copies(std::span<const BufferId> buffers) {
    for (const BufferId buffer : buffers) {
      Tensor& tensor = problem_.tensors[graph_.buffers[buffer].tensor];
      tensor.replayable = tensor.copyable = false;
    }
  }

  ActionId add_action(Action action, Ids reads, Ids makes, Ids after, Ids clones = {}) {
    action.allocates = action.scratch;
    if (!action.is_fetch()) action.link = problem_.nodes[action.step.id].link;
    for (const BufferId buffer : makes) action.allocates += graph_.buffers[buffer].bytes;
    GRAPHOPT_ASSERT(action.allocates >= 0);
    graph_.actions.push_back(action);
    reads_.push_back(std::move(reads));
    makes_.push_back(std::move(makes));
    after_.push_back(std::move(after));
    clones_.push_back(std::move(clones));
    return static_cast<ActionId>(graph_.actions.size() - 1);
  }

  /// The buffers whose bytes a view, or an in-place result of a pinned tensor, refers to. Its own token
  /// stands for all earlier ones, which keeps the lists of a long chain short.
  Ids alias(const Node& node, Tensor& tensor, const Ids& reads) {
    const bool follows = follows_base(node);
    const bool is_of_a_pack =
        problem_.tensors[tensor.base].producer == kNone && !tensor.resident;  // a pack is no node
    Ids buffers;
    std::ranges::copy_if(follows || is_of_a_pack ? std::span(reads) : graph_.buffers_of[tensor.base],
                         std::back_inserter(buffers),
                         [&](BufferId id) { return graph_.buffers[id].bytes > 0; });
    if (!follows) {
      forbid_copies(buffers);
      problem_.tensors[tensor.owner].replayable = problem_.tensors[tensor.owner].copyable = false;
      tensor.replayable = false;
    }
    return buffers;
  }

  void add_run(OpId id) {
    const Node& node = problem_.nodes[id];
    const Ids reads = buffers_of(node.reads);
    Action action{{Step::Kind::Run, id}, static_cast<ActionId>(graph_.actions.size()), node.seconds};
    action.scratch = node.scratch_bytes;
    Ids makes;
    for (const ValueId result : node.results) {
      Tensor& tensor = problem_.tensors[result];
      const bool is_next_version = tensor.base != kNone && !tensor.is_view && !tensor.pinned;
      const bool is_alias = tensor.base != kNone && !is_next_version;
      if (is_next_version) action.scratch -= tensor.bytes;
      Ids buffers = is_alias ? alias(node, tensor, reads) : Ids();
      makes.push_back(add_buffer(is_alias || tensor.resident ? 0 : tensor.bytes, result));
      buffers.push_back(makes.back());
      graph_.buffers_of.set(result, buffers);
    }
    if (node.replay.state_bytes > 0) makes.push_back(add_buffer(node.replay.state_bytes, kNone));

    Ids after;
    for (const OpId earlier : problem_.dependencies[id].after) {
      if (run_of_[earlier] != kNone) after.push_back(run_of_[earlier]);
    }
    for (const ValueId tensor : problem_.dependencies[id].shapes) {
      for (const BufferId buffer : graph_.buffers_of[tensor]) after.push_back(graph_.buffers[buffer].run);
    }
    run_of_[id] = add_action(action, reads, std::move(makes), std::move(after));
  }

  /// The nodes to run for a replay of `id`, or nothing if it has none. No copy of an overwritten operand is
  /// left to read, so the replay rebuilds it in fresh storage from the head of its in-place chain.
  [[nodiscard]] Ids find_clones(OpId id, std::size_t most) const {
    Ids clones;
    for (std::set<OpId, std::greater<>> open{id}; !open.empty();) {
      clones.push_back(open.extract(open.begin()).value());
      const Node::Replay& replay = problem_.nodes[clones.back()].replay;
      if (!replay.possible || clones.size() > most) return {};
      for (const Read read : replay.reads) {
        const Tensor& tensor = problem_.tensors[read.tensor];
        if (tensor.overwritten() ? !tensor.replayable : read.intact_until <= id) return {};
        if (tensor.overwritten()) open.insert(tensor.producer);
      }
    }
    return clones;
  }

  void add_replay(ActionId run) {
    // A node may rebuild this many nodes besides its own chain, which keeps the graph linear in size.
    constexpr std::size_t kMostForeignClones = 32;
    std::size_t most_clones = 1 + kMostForeignClones;
    Action action{{Step::Kind::Replay, graph_.actions[run].step.id}, run};
    // Its scratch is all that the clones allocate, less the buffers that it makes.
    Ids makes;
    for (const BufferId buffer : makes_[run]) {
      const ValueId id = graph_.buffers[buffer].tensor;
      if (id == kNone) continue;
      const Tensor& tensor = problem_.tensors[id];
      if (!tensor.replayable || tensor.is_view || tensor.overwritten()) continue;
      makes.push_back(buffer);
      action.scratch -= graph_.buffers[buffer].bytes;
      most_clones += chain_length_[id];
    }
    const Ids clones = makes.empty() ? Ids() : find_clones(action.step.id, most_clones);
    if (clones.empty()) return;

    const auto replay = static_cast<ActionId>(graph_.actions.size());
    std::vector<Read> operands;
    Ids reads;
    Ids after;
    std::int64_t in_kernels = 0;
    for (const OpId clone : clones) {
      const Node& node = problem_.nodes[clone];
      action.seconds += node.replay.seconds;
      action.scratch += node.replay.scratch_bytes;
      in_kernels = std::max(in_kernels, node.scratch_bytes);
      if (node.replay.state_bytes > 0) reads.push_back(makes_[run_of_[clone]].back());
      for (const Read read : node.replay.reads) {
        const Tensor& tensor = problem_.tensors[read.tensor];
        if (!tensor.overwritten()) operands.push_back(read);
      }
      for (const ValueId result : node.results) {
        const Tensor& tensor = problem_.tensors[result];
        if (tensor.base == kNone && !tensor.resident) action.scratch += tensor.bytes;
        // The original chain must have ended, or its remaining ops would get the clone's tensors.
        if (tensor.overwritten()) after.push_back(run_of_[tensor.last_write]);
      }
    }
    action.scratch += in_kernels;
    for (const Read read : operands) {
      if (read.intact_until != kNone) after_[run_of_[read.intact_until]].push_back(replay);
    }
    for (const BufferId buffer : makes) graph_.buffers[buffer].replay = replay;
    std::ranges::copy(buffers_of(operands), std::back_inserter(reads));
    add_action(action, std::move(reads), std::move(makes), std::move(after), clones);
  }

  void add_fetch(BufferId id) {
    Buffer& buffer = graph_.buffers[id];
    if (buffer.tensor == kNone || buffer.bytes == 0) return;
    const Tensor& tensor = problem_.tensors[buffer.tensor];
    if (tensor.copyable && !tensor.pinned && !tensor.overwritten())
      buffer.fetch = add_action({{Step::Kind::Fetch, buffer.tensor}, buffer.run}, {}, {id}, {});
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
    graph_.clones = flatten(std::move(clones_));
    graph_.readers = flatten(std::move(readers));
  }

  Problem& problem_;
  Graph graph_;
  std::vector<OpId> last_use_;      ///< By tensor, as are the next three.
  std::vector<OpId> chain_length_;  ///< The views and in-place ops between it and its allocation.
  std::vector<bool> is_read_;
  std::vector<bool> gives_shape_;
  std::int64_t largest_ = 0;
  std::vector<ActionId> run_of_;  ///< By node.
  std::vector<Ids> reads_;        ///< By action, as are the next three.
  std::vector<Ids> makes_;
  std::vector<Ids> after_;
  std::vector<Ids> clones_;
};

}  // namespace

Graph build_graph(Problem& problem, bool with_fetches) { return GraphBuilder(problem).build(with_fetches); }

}  // namespace graphopt::plan
