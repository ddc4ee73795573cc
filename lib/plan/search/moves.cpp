#include "plan/search/moves.hpp"

namespace graphopt::plan {

ProgramPoint Moves::maker_of(BufferId buffer, ProgramPoint reader) const {
  const auto& events = timeline_.events(buffer);
  if (graph_.buffers[buffer].replay == kNone && graph_.buffers[buffer].fetch == kNone) return events[0].point;
  std::size_t at = timeline_.event_from(buffer, reader) - 1;
  while (events[at].makes == 0) --at;
  return events[at].point;
}

ProgramPoint Moves::earlier_limit(ProgramPoint point) const {
  const ActionId id = timeline_.action_at(point);
  ProgramPoint limit = 0;
  for (const BufferId buffer : graph_.reads[id]) limit = std::max(limit, maker_of(buffer, point));
  if (!graph_.actions[id].is_run()) {
    for (const BufferId buffer : graph_.makes[id])
      limit = std::max<ProgramPoint>(limit,
                                     timeline_.events(buffer)[timeline_.event_from(buffer, point) - 1].point);
  }
  for (const ActionId other : graph_.after[id]) {
    for (const ProgramPoint earlier : timeline_.points_of(other)) limit = std::max(limit, earlier);
  }
  return limit;
}

ProgramPoint Moves::later_limit(ProgramPoint point) const {
  const ActionId id = timeline_.action_at(point);
  ProgramPoint limit = timeline_.end();
  for (const BufferId buffer : graph_.makes[id]) {
    const auto& events = timeline_.events(buffer);
    const std::size_t next = timeline_.event_from(buffer, point) + 1;
    if (next < events.size()) limit = std::min<ProgramPoint>(limit, events[next].point);
  }
  for (const ActionId other : graph_.before[id]) {
    for (const ProgramPoint later : timeline_.points_of(other)) limit = std::min(limit, later);
  }
  return limit;
}

/// The first free point from `from` towards `limit`, which it does not reach; 0 if there is none.
ProgramPoint Moves::free_point(ProgramPoint from, ProgramPoint limit) const {
  while (from != limit && !timeline_.is_free(from)) from = from < limit ? from + 1 : from - 1;
  return from == limit ? 0 : from;
}

bool Moves::shift(ProgramPoint point, ProgramPoint target, int pushes) {
  pushes_left_ = pushes;
  return push(point, target, target > point) != 0;
}

/// Where the step came to rest, or 0.
ProgramPoint Moves::push(ProgramPoint point, ProgramPoint target, bool later) {
  for (;;) {
    const ProgramPoint limit = later ? later_limit(point) : earlier_limit(point);
    if (later ? limit > target : limit < target) break;
    if (--pushes_left_ < 0) return 0;
    const ProgramPoint pushed = push(limit, target, later);
    if (pushed == 0) return 0;
    target = later ? pushed - 1 : pushed + 1;
  }
  target = free_point(target, point);
  if (target == 0) return 0;
  const ActionId id = timeline_.action_at(point);
  timeline_.erase(point);
  timeline_.insert(target, id);
  return target;
}

bool Moves::is_live_through(BufferId buffer, ProgramPoint point) const {
  const auto& events = timeline_.events(buffer);
  const std::size_t next = timeline_.event_from(buffer, point);
  return next > 0 && next < events.size() && events[next].makes == 0 && events[next].point > point;
}

/// Adds a replay or a fetch as late as it can before `point`, and sets `point` to it.
bool Moves::add_before(ProgramPoint& point, ActionId action) {
  for (const ActionId writer : graph_.before[action]) point = std::min(point, timeline_.points_of(writer)[0]);
  ProgramPoint earliest = timeline_.points_of(graph_.actions[action].run)[0];
  for (const ActionId writer : graph_.after[action])
    earliest = std::max(earliest, timeline_.points_of(writer)[0]);
  point = point > earliest ? free_point(point - 1, earliest) : 0;
  if (point != 0) timeline_.insert(point, action);
  return point != 0;
}

bool Moves::is_worth_replaying(BufferId buffer, double seconds_per_byte) {
  const Buffer& entry = graph_.buffers[buffer];
  if (entry.replay == kNone) return false;
  const double worth = seconds_per_byte * static_cast<double>(entry.bytes);
  return random_.fraction() * (worth + 0.5 * graph_.actions[entry.replay].seconds) < 0.9 * worth;
}

bool Moves::evict(BufferId buffer, ProgramPoint point, double seconds_per_byte, double most_seconds) {
  constexpr int kMostReplays = 48;
  ProgramPoint next = timeline_.events(buffer)[timeline_.event_from(buffer, point)].point;
  // Replays are numbered in the program's order, so taking the last first puts operands ahead of readers.
  pending_ = {graph_.buffers[buffer].replay};
  for (int count = 0; !pending_.empty(); ++count) {
    const auto last = std::ranges::max_element(pending_);
    const ActionId replay = *last;
    std::erase(pending_, replay);
    most_seconds -= graph_.actions[replay].seconds;
    if (most_seconds < 0 || count == kMostReplays || !add_before(next, replay) || next < point) return false;
    for (const BufferId operand : graph_.reads[replay]) {
      // If this replay alone keeps an operand live across `point`, consider replaying that too.
      const auto& events = timeline_.events(operand);
      const std::size_t at = timeline_.event_from(operand, next);
      const bool is_extended =
          events[at - 1].point < point && (at + 1 == events.size() || events[at + 1].makes != 0);
      if (is_extended && is_worth_replaying(operand, seconds_per_byte))
        pending_.push_back(graph_.buffers[operand].replay);
    }
  }
  return true;
}

bool Moves::offload(BufferId buffer, ProgramPoint point) {
  ProgramPoint next = timeline_.events(buffer)[timeline_.event_from(buffer, point)].point;
  return add_before(next, graph_.buffers[buffer].fetch);
}

bool Moves::is_unread(ProgramPoint point) const {
  return std::ranges::all_of(graph_.makes[timeline_.action_at(point)], [&](BufferId buffer) {
    const auto& events = timeline_.events(buffer);
    const std::size_t next = timeline_.event_from(buffer, point) + 1;
    return next == events.size() || events[next].makes != 0;
  });
}

void Moves::remove(ProgramPoint point) {
  for (pending_ = {point}; !pending_.empty();) {
    const ProgramPoint gone = pending_.back();
    pending_.pop_back();
    if (timeline_.is_free(gone)) continue;
    const ActionId id = timeline_.action_at(gone);
    const ProgramPoint run = timeline_.points_of(graph_.actions[id].run)[0];
    const bool was_idle_run = gone == point && is_unread(run);
    timeline_.erase(gone);
    // A run whose own results were never read moves down to replace its replay.
    if (was_idle_run && later_limit(run) > gone) shift(run, gone, 0);
    for (const BufferId operand : graph_.reads[id]) {
      const ProgramPoint maker = maker_of(operand, gone);
      if (!graph_.actions[timeline_.action_at(maker)].is_run() && is_unread(maker)) pending_.push_back(maker);
    }
  }
}

}  // namespace graphopt::plan
