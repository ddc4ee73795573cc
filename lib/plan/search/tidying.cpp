#include "plan/search/annealing.hpp"
#include "plan/search/moves.hpp"

namespace graphopt::plan {
namespace {

class Tidier {
 public:
  Tidier(const Graph& graph, const Order& order, std::int64_t budget)
      : graph_(graph), budget_(budget), timeline_(graph, order, 1), moves_(graph, timeline_, random_) {}

  Order run() && {
    remove_needless_steps();
    for (int sweep = 0; sweep < 8; ++sweep) {
      timeline_.reset(Timeline::order_of(timeline_.steps()));
      if (!move_runs_home(sweep % 2 == 0) && sweep > 0) break;
    }
    timeline_.reset(Timeline::order_of(timeline_.steps()));
    delay_added_steps();
    return Timeline::order_of(timeline_.steps());
  }

 private:
  bool keep_if_within_budget(bool is_made) {
    if (is_made) timeline_.measure();
    const bool is_kept = is_made && timeline_.peak() <= budget_;
    is_kept ? timeline_.keep() : timeline_.undo();
    return is_kept;
  }

  [[nodiscard]] bool is_added(Place place) const { return timeline_.action_at(place) >= graph_.runs; }

  void remove_needless_steps() {
    std::vector<Timeline::Entry> steps = timeline_.steps();
    std::ranges::stable_sort(steps, std::greater(),
                             [&](Timeline::Entry step) { return graph_.actions[step.action].seconds; });
    for (const Timeline::Entry step : steps) {
      if (timeline_.is_free(step.place) || !is_added(step.place)) continue;
      moves_.remove(step.place);
      keep_if_within_budget(true);
    }
  }

  // Half a sweep of an insertion sort: each run passes those on one side of it that belong on the other.
  bool move_runs_home(bool later) {
    bool has_moved = false;
    for (ActionId i = 0; i < graph_.runs; ++i) {
      const ActionId run = later ? graph_.runs - 1 - i : i;
      const Place place = timeline_.places_of(run)[0];
      const Place limit = later ? moves_.later_limit(place) : moves_.earlier_limit(place);
      const auto beyond = [&](Place from) {
        return later ? timeline_.step_after(from) : timeline_.step_before(from);
      };
      Place passed = place;
      for (Place next = beyond(place); next != limit; next = beyond(next)) {
        if (is_added(next)) continue;
        if ((timeline_.action_at(next) > run) == later) break;
        passed = next;
      }
      if (passed == place) continue;
      const Place target = later ? beyond(passed) - 1 : beyond(passed) + 1;
      has_moved |= keep_if_within_budget(moves_.shift(place, target, 0));
    }
    return has_moved;
  }

  void delay_added_steps() {
    for (Place place = timeline_.step_before(timeline_.end()); place != 0;
         place = timeline_.step_before(place)) {
      if (!is_added(place)) continue;
      const Place limit = moves_.later_limit(place);
      if (limit - 1 > place) keep_if_within_budget(moves_.shift(place, limit - 1, 0));
    }
  }

  const Graph& graph_;
  std::int64_t budget_;
  Random random_{0};
  Timeline timeline_;
  Moves moves_;
};

}  // namespace

Order tidy(const Graph& graph, const Order& order, std::int64_t budget) {
  return Tidier(graph, order, budget).run();
}

}  // namespace graphopt::plan
