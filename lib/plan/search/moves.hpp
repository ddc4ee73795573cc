#pragma once

// Edits that turn one valid plan into another. Each returns false if it could not be made, and the timeline
// must then be rolled back.

#include "plan/search/numerics.hpp"
#include "plan/search/timeline.hpp"

namespace graphopt::plan {

class Moves {
 public:
  Moves(const Graph& graph, Timeline& timeline, Random& random)
      : graph_(graph), timeline_(timeline), random_(random) {}

  /// The nearest steps that the one at `point` cannot pass.
  [[nodiscard]] ProgramPoint earlier_limit(ProgramPoint point) const;
  [[nodiscard]] ProgramPoint later_limit(ProgramPoint point) const;

  /// Moves a step to `target`, or as near as there is room, and up to `pushes` steps that are in its way.
  bool shift(ProgramPoint point, ProgramPoint target, int pushes);

  /// Whether `buffer` is in memory at `point` only for the sake of a later step.
  [[nodiscard]] bool is_live_through(BufferId buffer, ProgramPoint point) const;

  /// Drops a buffer that is idle at `point`, and makes it again just before its next read, together with
  /// those of its ancestors that seem worth it at `seconds_per_byte`. It gives up beyond `most_seconds`.
  bool evict(BufferId buffer, ProgramPoint point, double seconds_per_byte, double most_seconds);

  /// The same by a fetch.
  bool offload(BufferId buffer, ProgramPoint point);

  /// Removes a replay or a fetch, and those that served it alone.
  void remove(ProgramPoint point);

 private:
  ProgramPoint push(ProgramPoint point, ProgramPoint target, bool later);
  [[nodiscard]] ProgramPoint free_point(ProgramPoint from, ProgramPoint limit) const;
  bool add_before(ProgramPoint& point, ActionId action);
  [[nodiscard]] bool is_worth_replaying(BufferId buffer, double seconds_per_byte);
  [[nodiscard]] bool is_unread(ProgramPoint point) const;
  [[nodiscard]] ProgramPoint maker_of(BufferId buffer, ProgramPoint reader) const;

  const Graph& graph_;
  Timeline& timeline_;
  Random& random_;
  int pushes_left_ = 0;
  std::vector<std::uint32_t> pending_;
};

}  // namespace graphopt::plan
