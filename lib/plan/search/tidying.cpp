#include "plan/search/moves.hpp"
#include "plan/search/search.hpp"

namespace graphopt::plan {
namespace {

class Tidier {
 public:
  Tidier(const Graph& graph, const Order& order, const Order& wanted, std::int64_t budget)
      : graph_(graph),
        wanted_(wanted),
        rank_(graph.runs),
        budget_(budget),
        timeline_(graph, order, 1),
        moves_(graph, timeline_, random_) {
    for (ActionId at = 0; at < graph.runs; ++at) rank_[wanted[at]] = at;
  }

  Order run() && {
    remove_needless_steps();
    for (int sweep = 0; sweep < 8; ++sweep) {
      timeline_.reset(Timeline::order_of(timeline_.steps()));
      if (!restore_order(sweep % 2 == 0) && sweep > 0) break;
    }
    timeline_.reset(Timeline::order_of(timeline_.steps()));
    delay_added_steps();
    return Timeline::order_of(timeline_.steps());
  }

 private:
  bool keep_if_within_budget(bool is_made) {
    if (is_made) timeline_.measure();
    const bool is_kept = is_made && timeline_.peak() <= budget_;
    is_kept ? timeline_.commit() : timeline_.rollback();
    return is_kept;
  }

  [[nodiscard]] bool is_added(ProgramPoint point) const { return timeline_.action_at(point) >= graph_.runs; }

  void remove_needless_steps() {
    std::vector<Timeline::Entry> steps = timeline_.steps();
    std::ranges::stable_sort(steps, std::greater(),
                             [&](Timeline::Entry step) { return graph_.actions[step.action].seconds; });
    for (const Timeline::Entry step : steps) {
      if (timeline_.is_free(step.point) || !is_added(step.point)) continue;
      moves_.remove(step.point);
      keep_if_within_budget(true);
    }
  }

  // Half a sweep of an insertion sort: each run passes those on one side of it that belong on the other.
  bool restore_order(bool later) {
    bool has_moved = false;
    for (ActionId i = 0; i < graph_.runs; ++i) {
      const ActionId run = wanted_[later ? graph_.runs - 1 - i : i];
      const ProgramPoint point = timeline_.points_of(run)[0];
      const ProgramPoint limit = later ? moves_.later_limit(point) : moves_.earlier_limit(point);
      const auto beyond = [&](ProgramPoint from) {
        return later ? timeline_.step_after(from) : timeline_.step_before(from);
      };
      ProgramPoint passed = point;
      for (ProgramPoint next = beyond(point); next != limit; next = beyond(next)) {
        if (is_added(next)) continue;
        if ((rank_[timeline_.action_at(next)] > rank_[run]) == later) break;
        passed = next;
      }
      if (passed == point) continue;
      const ProgramPoint target = later ? beyond(passed) - 1 : beyond(passed) + 1;
      has_moved |= keep_if_within_budget(moves_.shift(point, target, 0));
    }
    return has_moved;
  }

  void delay_added_steps() {
    for (ProgramPoint point = timeline_.step_before(timeline_.end()); point != 0;
         point = timeline_.step_before(point)) {
      if (!is_added(point)) continue;
      const ProgramPoint limit = moves_.later_limit(point);
      if (limit - 1 > point) keep_if_within_budget(moves_.shift(point, limit - 1, 0));
    }
  }

  const Graph& graph_;
  const Order& wanted_;
  std::vector<ActionId> rank_;  ///< By run: its position in that order.
  std::int64_t budget_;
  Random random_{0};
  Timeline timeline_;
  Moves moves_;
};

}  // namespace

Order tidy(const Graph& graph, const Order& order, const Order& wanted, std::int64_t budget) {
  return Tidier(graph, order, wanted, budget).run();
}

}  // namespace graphopt::plan
