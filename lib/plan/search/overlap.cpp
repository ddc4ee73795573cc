#include <algorithm>
#include <limits>
#include <numeric>

#include "plan/search/search.hpp"

namespace graphopt::plan {
namespace {

using Waits = std::vector<std::pair<std::size_t, ValueId>>;

class Overlapper {
 public:
  Overlapper(const Graph& graph, const Order& order, std::int64_t budget, double seconds_per_byte)
      : graph_(graph),
        order_(order),
        budget_(budget),
        seconds_per_byte_(seconds_per_byte),
        memory_(memory_of(graph, order)),
        starts_(order.size() + 1),
        held_until_(graph.buffers.size()),
        first_remade_(graph.buffers.size(), order.size()),
        previous_event_(order.size()),
        position_(graph.runs),
        is_fetched_(graph.buffers.size()) {
    std::vector<std::size_t> last_event(graph.buffers.size());
    for (std::size_t at = 0; at < order.size(); ++at) {
      const Action& action = graph.actions[order[at]];
      starts_[at + 1] = starts_[at] + (action.copies_to_device() ? 0 : action.seconds);
      if (action.is_run()) position_[order[at]] = at;
      for (const BufferId buffer : graph.makes[order[at]]) {
        if (!action.is_run()) first_remade_[buffer] = std::min(first_remade_[buffer], at);
        if (action.copies_to_device()) previous_event_[at] = last_event[buffer];
        is_fetched_[buffer] = is_fetched_[buffer] || action.is_fetch();
      }
      for (const FlatLists* list : {&graph.reads, &graph.makes}) {
        for (const BufferId buffer : (*list)[order[at]]) {
          last_event[buffer] = at;
          if (at < first_remade_[buffer]) held_until_[buffer] = at + 1;
        }
      }
    }
  }

  Schedule run(const Problem& problem) && {
    Waits waits = hold_while_copying();
    const std::vector<std::size_t> goes_before = start_fetches_early();

    std::vector<std::size_t> sorted(order_.size());
    std::iota(sorted.begin(), sorted.end(), 0);
    const auto key = [&](std::size_t at) {
      return std::pair(goes_before[at], !graph_.actions[order_[at]].copies_to_device());
    };
    std::ranges::stable_sort(sorted, {}, key);
    Order order;
    for (const std::size_t at : sorted) order.push_back(order_[at]);
    for (auto& [position, tensor] : waits)
      position = static_cast<std::size_t>(
          std::ranges::lower_bound(sorted, std::pair(position, false), {}, key) - sorted.begin());
    std::ranges::sort(waits);
    return expand(problem, graph_, order, waits);
  }

 private:
  [[nodiscard]] double seconds_to_move(BufferId buffer) const {
    return seconds_per_byte_ * static_cast<double>(graph_.buffers[buffer].bytes);
  }

  bool make_room(std::size_t at, BufferId buffer) {
    const bool fits = memory_[at] + graph_.buffers[buffer].bytes <= budget_;
    if (fits) memory_[at] += graph_.buffers[buffer].bytes;
    return fits;
  }

  /// Holds a buffer's first copy until the link is free, as far as memory and `limit` allow.
  void hold(BufferId buffer, std::size_t limit, double& link_is_free, Waits& waits) {
    std::size_t& until = held_until_[buffer];
    const std::size_t unheld = until;
    limit = std::min(limit, first_remade_[buffer]);
    while (until < limit && starts_[until] < link_is_free && make_room(until, buffer)) ++until;
    if (until > unheld) waits.emplace_back(until, graph_.buffers[buffer].tensor);
    link_is_free = std::min(link_is_free, starts_[until]);  // after a stall the link has caught up
  }

  Waits hold_while_copying() {
    Waits waits;
    double link_is_free = 0;
    for (std::size_t at = 0; at < order_.size(); ++at) {
      if (order_[at] >= graph_.runs) continue;
      if (graph_.actions[order_[at]].link.stored > 0) hold_while_storing(at, link_is_free, waits);
      for (const BufferId buffer : graph_.makes[order_[at]]) {
        if (!is_fetched_[buffer]) continue;
        link_is_free = std::max(link_is_free, starts_[at + 1]) + seconds_to_move(buffer);
        hold(buffer, order_.size(), link_is_free, waits);
      }
    }
    return waits;
  }

  void hold_while_storing(std::size_t at, double& link_is_free, Waits& waits) {
    const ActionId store = order_[at];
    link_is_free = std::max(link_is_free, starts_[at]) +
                   seconds_per_byte_ * static_cast<double>(graph_.actions[store].link.stored);
    std::size_t limit = order_.size() - 1;
    for (const ActionId later : graph_.before[store]) {
      if (later < graph_.runs) limit = std::min(limit, position_[later]);
    }
    for (const BufferId id : graph_.reads[store]) {
      const Buffer& buffer = graph_.buffers[id];
      if (buffer.bytes > 0 && !buffer.is_output && at < first_remade_[id])
        hold(id, limit, link_is_free, waits);
    }
  }

  /// For each step, the position before which it is to go.
  std::vector<std::size_t> start_fetches_early() {
    std::vector<std::size_t> goes_before(order_.size());
    std::iota(goes_before.begin(), goes_before.end(), 0);
    double link_is_taken = std::numeric_limits<double>::infinity();
    for (std::size_t at = order_.size(); at-- > 0;) {
      if (!graph_.actions[order_[at]].copies_to_device()) continue;
      const BufferId buffer = graph_.makes[order_[at]][0];
      link_is_taken = std::min(link_is_taken, starts_[at]) - seconds_to_move(buffer);
      std::size_t earliest =
          order_[at] < graph_.runs ? 0 : std::max(previous_event_[at] + 1, held_until_[buffer]);
      for (const ActionId earlier : graph_.after[order_[at]])
        earliest = std::max(earliest, earlier < graph_.runs ? position_[earlier] + 1 : at);
      std::size_t& position = goes_before[at];
      while (position > earliest && starts_[position] > link_is_taken && make_room(position - 1, buffer))
        --position;
      link_is_taken = std::max(link_is_taken, starts_[position]);
    }
    return goes_before;
  }

  const Graph& graph_;
  const Order& order_;
  std::int64_t budget_;
  double seconds_per_byte_;
  std::vector<std::int64_t> memory_;
  std::vector<double> starts_;               ///< Of each step, if nothing stalls.
  std::vector<std::size_t> held_until_;      ///< By buffer: the step before which its first copy is freed,
  std::vector<std::size_t> first_remade_;    ///< and that at which its second is made.
  std::vector<std::size_t> previous_event_;  ///< By fetch step: the last step before it that had its buffer.
  std::vector<std::size_t> position_;        ///< By run.
  std::vector<bool> is_fetched_;
};

}  // namespace

Schedule overlap_transfers(const Problem& problem, const Graph& graph, const Order& order,
                           std::int64_t budget, double seconds_per_byte) {
  return Overlapper(graph, order, budget, seconds_per_byte).run(problem);
}

}  // namespace graphopt::plan
