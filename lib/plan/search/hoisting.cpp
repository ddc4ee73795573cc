// List scheduling: the program's order, except that a ready run which frees memory, or stores, goes first.

#include <algorithm>
#include <numeric>

#include "plan/search/search.hpp"

namespace graphopt::plan {
namespace {

class Hoister {
 public:
  explicit Hoister(const Graph& graph)
      : graph_(graph), unmet_(graph.runs), readers_left_(graph.buffers.size()), is_placed_(graph.runs) {
    for (ActionId run = 0; run < graph.runs; ++run) {
      for (const BufferId operand : graph.reads[run]) ++readers_left_[operand];
      unmet_[run] = graph.reads[run].size() +
                    static_cast<std::size_t>(std::ranges::count_if(
                        graph.after[run], [&](ActionId other) { return other < graph.runs; }));
    }
  }

  Order run(const Order& order) && {
    for (const ActionId next : order) {
      if (!is_placed_[next]) place(next);
      while (!candidates_.empty()) {
        const ActionId run = candidates_.back();
        candidates_.pop_back();
        if (!is_placed_[run] && unmet_[run] == 0 &&
            (frees_memory(run) || graph_.actions[run].link.stored > 0))
          place(run);
      }
    }
    return std::move(order_);
  }

 private:
  // A run that allocates as much as it frees may still clear the way for one that frees more.
  [[nodiscard]] bool frees_memory(ActionId run) const {
    std::int64_t freed = 0;
    for (const BufferId operand : graph_.reads[run]) {
      if (readers_left_[operand] == 1 && !graph_.buffers[operand].is_output)
        freed += graph_.buffers[operand].bytes;
    }
    return freed > 0 && freed >= graph_.actions[run].allocates;
  }

  void place(ActionId run) {
    is_placed_[run] = true;
    order_.push_back(run);
    const auto meet = [&](ActionId other) {
      if (other < graph_.runs && --unmet_[other] == 0) candidates_.push_back(other);
    };
    for (const BufferId result : graph_.makes[run]) std::ranges::for_each(graph_.readers[result], meet);
    std::ranges::for_each(graph_.before[run], meet);
    for (const BufferId operand : graph_.reads[run]) {
      if (--readers_left_[operand] != 1) continue;
      std::ranges::copy_if(graph_.readers[operand], std::back_inserter(candidates_),
                           [&](ActionId other) { return other < graph_.runs; });
    }
  }

  const Graph& graph_;
  std::vector<std::size_t> unmet_;
  std::vector<std::size_t> readers_left_;
  std::vector<bool> is_placed_;
  std::vector<ActionId> candidates_;
  Order order_;
};

double mean_memory(const Graph& graph, const Order& order) {
  const std::vector<std::int64_t> memory = memory_of(graph, order);
  return std::accumulate(memory.begin(), memory.end(), 0.0) / static_cast<double>(memory.size() + 1);
}

// An optimizer's foreach ops do one thing to every tensor, and then the next. This finishes a tensor at a
// time: the store of the latest result comes first, with all that it needs.
Order store_by_store(const Graph& graph) {
  std::vector<std::pair<ActionId, ActionId>> stores;
  for (ActionId run = 0; run < graph.runs; ++run) {
    if (graph.actions[run].link.stored > 0 && !graph.reads[run].empty())
      stores.emplace_back(graph.buffers[graph.reads[run].back()].run, run);
  }
  std::ranges::sort(stores, std::greater());
  Order order;
  std::vector<bool> is_placed(graph.runs);
  const auto add = [&](ActionId run) {
    if (run >= graph.runs || is_placed[run]) return;
    is_placed[run] = true;
    order.push_back(run);
  };
  for (const auto& [source, store] : stores) {
    const auto first = std::ssize(order);
    add(store);
    for (auto at = static_cast<std::size_t>(first); at < order.size(); ++at) {
      const ActionId run = order[at];
      for (const BufferId operand : graph.reads[run]) add(graph.buffers[operand].run);
      std::ranges::for_each(graph.after[run], add);
    }
    std::sort(order.begin() + first, order.end());
  }
  std::ranges::for_each(graph.program_order(), add);
  return order;
}

}  // namespace

Order hoist_frees(const Graph& graph) {
  const bool stores =
      std::ranges::any_of(graph.actions, [](const Action& action) { return action.link.stored > 0; });
  const Order own = stores ? Hoister(graph).run(graph.program_order()) : graph.program_order();
  const Order hoisted = Hoister(graph).run(store_by_store(graph));
  const auto cost = [&](const Order& order) {
    return std::pair(peak_of(graph, order), mean_memory(graph, order));
  };
  return cost(hoisted) < cost(own) ? hoisted : own;
}

}  // namespace graphopt::plan
