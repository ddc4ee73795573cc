#pragma once

// Edits that turn one valid plan into another. Each returns false if it could not be made, and the timeline
// must then be undone.

#include "plan/search/numerics.hpp"
#include "plan/search/timeline.hpp"

namespace graphopt::plan {

class Moves {
 public:
  Moves(const Graph& graph, Timeline& timeline, Random& random)
      : graph_(graph), timeline_(timeline), random_(random) {}

  /// The nearest steps that the one at `place` cannot pass.
  [[nodiscard]] Place earlier_limit(Place place) const;
  [[nodiscard]] Place later_limit(Place place) const;

  /// Moves a step to `target`, or as near as there is room, and up to `pushes` steps that are in its way.
  bool shift(Place place, Place target, int pushes);

  /// Whether `buffer` is in memory at `place` only for the sake of a later step.
  [[nodiscard]] bool is_idle(BufferId buffer, Place place) const;

  /// Drops a buffer that is idle at `place`, and makes it again just before its next read, together with
  /// those of its ancestors that seem worth it at `seconds_per_byte`. It gives up beyond `most_seconds`.
  bool evict(BufferId buffer, Place place, double seconds_per_byte, double most_seconds);

  /// The same by a fetch.
  bool offload(BufferId buffer, Place place);

  /// Removes a replay or a fetch, and those that served it alone.
  void remove(Place place);

 private:
  Place push(Place place, Place target, bool later);
  [[nodiscard]] Place free_place(Place from, Place limit) const;
  bool add_before(Place& place, ActionId action);
  [[nodiscard]] bool is_worth_replaying(BufferId buffer, double seconds_per_byte);
  [[nodiscard]] bool is_unread(Place place) const;
  [[nodiscard]] Place maker_of(BufferId buffer, Place reader) const;

  const Graph& graph_;
  Timeline& timeline_;
  Random& random_;
  int pushes_left_ = 0;
  std::vector<std::uint32_t> pending_;
};

}  // namespace graphopt::plan
