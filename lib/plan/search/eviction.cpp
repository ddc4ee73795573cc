// A plan that is made in one pass over the order, as a cache would run it: what does not fit is evicted, and
// is fetched or replayed when it is next read.

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "plan/search/search.hpp"

namespace graphopt::plan {
namespace {

using Position = std::uint32_t;

/// Chooses what is offloaded: the narrowest places of the forward pass, so that no replay reaches far back.
///
/// A place is a depth in the dataflow and not a time, because the tiles of one op have one depth.
class Checkpoints {
 public:
  Checkpoints(const Graph& graph, const Order& order, Position top)
      : graph_(graph), from_(graph.buffers.size(), kNone), to_(graph.buffers.size()), is_saved_(to_.size()) {
    for (Position at = 0; at < order.size(); ++at) {
      if (at <= top) {
        add_forward_run(order[at]);
      } else {
        for (const BufferId id : graph.reads[order[at]]) is_saved_[id] = from_[id] != kNone;
      }
    }
    width_.resize(depth_ + 2);
    saved_.resize(depth_ + 2);
    for (BufferId id = 0; id < from_.size(); ++id) {
      if (from_[id] == kNone) continue;
      width_[from_[id]] += graph.buffers[id].bytes;
      width_[to_[id]] -= graph.buffers[id].bytes;
      saved_[from_[id]] += is_saved_[id] ? graph.buffers[id].bytes : 0;
    }
    std::partial_sum(width_.begin(), width_.end(), width_.begin());
    std::partial_sum(saved_.begin(), saved_.end(), saved_.begin());
  }

  /// By buffer. What the host has left goes to the results that take longest to replay.
  [[nodiscard]] std::vector<bool> choose(const TransferModel& link, std::int64_t budget) const {
    std::vector<bool> chosen;
    std::int64_t room = -1;
    for (std::int64_t stretch = budget / 2 + 1; room < 0; stretch += stretch / 4 + 1) {
      chosen = crossing(narrow_places(stretch));
      room = link.host_bytes;
      for (BufferId id = 0; id < chosen.size(); ++id) room -= chosen[id] ? graph_.buffers[id].bytes : 0;
    }
    std::vector<std::pair<double, ActionId>> slow;
    for (BufferId id = 0; id < chosen.size(); ++id) {
      const ActionId replay = graph_.buffers[id].replay;
      if (!is_saved_[id] || replay == kNone) continue;
      const Action& action = graph_.actions[replay];
      const double transfer = 2 * link.seconds_per_byte * static_cast<double>(action.allocates);
      if (action.seconds > transfer) slow.emplace_back(action.seconds / transfer, replay);
    }
    std::ranges::sort(slow, std::greater());
    for (const auto& [gain, replay] : slow) {
      if (graph_.actions[replay].allocates > room) continue;
      for (const BufferId id : graph_.makes[replay]) {
        if (chosen[id] || graph_.buffers[id].fetch == kNone) continue;
        chosen[id] = true;
        room -= graph_.buffers[id].bytes;
      }
    }
    return chosen;
  }

 private:
  void add_forward_run(ActionId run) {
    const auto has_replay = [&](BufferId id) { return graph_.buffers[id].replay != kNone; };
    if (graph_.reads[run].empty() && std::ranges::all_of(graph_.makes[run], has_replay))
      return;  // a fill or a streamed weight can be made again at any depth
    Position depth = 0;
    for (const BufferId id : graph_.reads[run]) depth = std::max(depth, from_[id] + 1);
    for (const BufferId id : graph_.reads[run]) to_[id] = std::max(to_[id], depth);
    for (const BufferId id : graph_.makes[run]) from_[id] = to_[id] = depth;
    depth_ = std::max(depth_, depth);
  }

  /// Between two of them, at most about `stretch` bytes are saved for the backward pass.
  [[nodiscard]] std::vector<Position> narrow_places(std::int64_t stretch) const {
    std::vector<Position> places;
    for (Position last = 0;;) {
      const auto reach = [&](std::int64_t bytes) {
        const auto beyond = std::ranges::upper_bound(saved_, saved_[last] + bytes) - saved_.begin();
        return std::max(last + 1, static_cast<Position>(beyond - 1));
      };
      const Position furthest = reach(stretch);
      if (furthest >= depth_) return places;
      last = reach(stretch / 8);
      for (Position at = last; at <= furthest; ++at) last = width_[at] <= width_[last] ? at : last;
      places.push_back(last);
    }
  }

  [[nodiscard]] std::vector<bool> crossing(const std::vector<Position>& places) const {
    std::vector<bool> crosses(from_.size());
    for (BufferId id = 0; id < from_.size(); ++id) {
      const auto place = std::ranges::lower_bound(places, from_[id]);
      crosses[id] = place != places.end() && *place < to_[id] && graph_.buffers[id].fetch != kNone;
    }
    return crosses;
  }

  const Graph& graph_;
  std::vector<Position> from_;  ///< By buffer: the depth of its run, or kNone outside the forward pass,
  std::vector<Position> to_;    ///< and that of its last reader in that pass.
  std::vector<bool> is_saved_;
  Position depth_ = 0;
  std::vector<std::int64_t> width_;  ///< By depth, as is the next.
  std::vector<std::int64_t> saved_;
};

class Evictor {
 public:
  Evictor(const Graph& graph, const Order& order, const Goal& goal)
      : graph_(graph),
        order_(order),
        budget_(goal.budget),
        position_(graph.runs),
        states_(graph.buffers.size()),
        expiring_(order.size()) {
    for (Position at = 0; at < order.size(); ++at) {
      position_[order[at]] = at;
      for (const FlatLists* list : {&graph.makes, &graph.reads}) {
        for (const BufferId id : (*list)[order[at]]) states_[id].last_need = at;
      }
    }
    for (auto at = static_cast<Position>(order.size()); at-- > 0;) {
      for (const BufferId id : graph.reads[order[at]]) states_[id].reads.push_back(at);
    }
    const std::vector<std::int64_t> memory = memory_of(graph, order);
    const auto top = static_cast<Position>(std::ranges::max_element(memory) - memory.begin());
    choose_remakes(top, Checkpoints(graph, order, top).choose(goal.transfers, budget_), goal.transfers);
  }

  /// Empty if it would repeat too much.
  Order run() && {
    constexpr std::size_t kMostGrowth = 5;
    for (now_ = 0; now_ < order_.size(); ++now_) {
      for (open(order_[now_]); !open_.empty();) {
        if (plan_.size() > kMostGrowth * order_.size()) return {};
        advance();
      }
      for (const BufferId id : graph_.reads[order_[now_]]) states_[id].reads.pop_back();
      for (const BufferId id : expiring_[now_]) set_live(id, false);
    }
    return std::move(plan_);
  }

 private:
  struct State {
    std::vector<Position> reads;  ///< By runs that are still to come, the next one last.
    Position last_need = 0;       ///< By a run, or by a replay for one.
    ActionId remake = kNone;
    double reluctance = 1;      ///< To evict it. It grows slowly with the time that a byte takes to remake.
    std::uint32_t readers = 0;  ///< Among the open actions.
    bool is_live = false;
    bool is_listed = false;
  };

  void choose_remakes(Position top, const std::vector<bool>& is_offloaded, const TransferModel& link) {
    for (auto at = static_cast<Position>(order_.size()); at-- > 0;) {
      for (const BufferId id : graph_.makes[order_[at]]) {
        const Buffer& buffer = graph_.buffers[id];
        State& state = states_[id];
        if (buffer.is_output) continue;
        expiring_[state.last_need].push_back(id);
        if (buffer.bytes == 0) continue;
        const bool is_forward = at <= top || graph_.actions[buffer.run].link.fetched > 0;
        if (is_offloaded[id]) {
          state.remake = buffer.fetch;
        } else if (is_forward && buffer.replay != kNone && is_intact_until(buffer.replay, state.last_need)) {
          state.remake = buffer.replay;
          for (const BufferId operand : graph_.reads[buffer.replay])
            states_[operand].last_need = std::max(states_[operand].last_need, state.last_need);
          const double seconds = graph_.actions[buffer.replay].seconds;
          state.reluctance += std::sqrt(seconds / static_cast<double>(buffer.bytes) / link.seconds_per_byte);
        }
      }
    }
  }

  [[nodiscard]] bool is_intact_until(ActionId replay, Position last) const {
    return std::ranges::all_of(graph_.before[replay], [&](ActionId run) { return position_[run] > last; });
  }

  [[nodiscard]] bool can_remake(const State& state) const {
    return state.remake != kNone && std::ranges::all_of(graph_.after[state.remake],
                                                        [&](ActionId run) { return position_[run] < now_; });
  }

  void set_live(BufferId id, bool is_live) {
    State& state = states_[id];
    if (state.is_live != is_live) live_bytes_ += (is_live ? 1 : -1) * graph_.buffers[id].bytes;
    state.is_live = is_live;
    if (is_live && state.remake != kNone && !std::exchange(state.is_listed, true)) evictable_.push_back(id);
  }

  void open(ActionId action) {
    open_.push_back(action);
    for (const BufferId id : graph_.reads[action]) ++states_[id].readers;
  }

  /// Opens the remake of an operand of the innermost open action, or takes that action if it lacks none.
  void advance() {
    const ActionId action = open_.back();
    for (const BufferId id : graph_.reads[action]) {
      if (!states_[id].is_live && can_remake(states_[id])) return open(states_[id].remake);
    }
    make_room(graph_.actions[action].allocates);
    plan_.push_back(action);
    open_.pop_back();
    for (const BufferId id : graph_.reads[action]) --states_[id].readers;
    for (const BufferId id : graph_.makes[action]) set_live(id, states_[id].last_need >= now_);
  }

  // As in Belady's rule, the buffer that is needed last goes first.
  void make_room(std::int64_t bytes) {
    if (live_bytes_ + bytes <= budget_) return;
    std::erase_if(evictable_, [&](BufferId id) { return !(states_[id].is_listed = states_[id].is_live); });
    std::vector<std::pair<double, BufferId>> victims;
    for (const BufferId id : evictable_) {
      const State& state = states_[id];
      const Position next = state.reads.empty() ? state.last_need : state.reads.back();
      if (state.readers == 0 && can_remake(state)) victims.emplace_back((next - now_) / state.reluctance, id);
    }
    for (std::ranges::make_heap(victims); live_bytes_ + bytes > budget_ && !victims.empty();
         victims.pop_back()) {
      std::ranges::pop_heap(victims);
      set_live(victims.back().second, false);
    }
  }

  const Graph& graph_;
  const Order& order_;
  std::int64_t budget_;
  std::vector<Position> position_;               ///< By run.
  std::vector<State> states_;                    ///< By buffer.
  std::vector<std::vector<BufferId>> expiring_;  ///< By position: the buffers that are last needed there.
  std::vector<BufferId> evictable_;              ///< It has all that are live and have a remake.
  std::vector<ActionId> open_;                   ///< Each waits for a result of the next.
  Order plan_;
  std::int64_t live_bytes_ = 0;
  Position now_ = 0;
};

}  // namespace

Plan evict_in_one_pass(const Graph& graph, const Order& order, const Goal& goal) {
  Order planned = order.empty() ? Order() : Evictor(graph, order, goal).run();
  if (planned.empty()) planned = order;
  const std::int64_t peak = peak_of(graph, planned);
  const double seconds = seconds_of_replays(graph, planned);
  return {std::move(planned), peak, seconds};
}

}  // namespace graphopt::plan
