#include "plan/search/moves.hpp"

namespace graphopt::plan {

Place Moves::maker_of(BufferId buffer, Place reader) const {
  const auto& events = timeline_.events(buffer);
  if (graph_.buffers[buffer].replay == kNone && graph_.buffers[buffer].fetch == kNone) return events[0].place;
  std::size_t at = timeline_.event_from(buffer, reader) - 1;
  while (events[at].makes == 0) --at;
  return events[at].place;
}

Place Moves::earlier_limit(Place place) const {
  const ActionId id = timeline_.action_at(place);
  Place limit = 0;
  for (const BufferId buffer : graph_.reads[id]) limit = std::max(limit, maker_of(buffer, place));
  if (!graph_.actions[id].is_run()) {
    for (const BufferId buffer : graph_.makes[id])
      limit = std::max<Place>(limit, timeline_.events(buffer)[timeline_.event_from(buffer, place) - 1].place);
  }
  for (const ActionId other : graph_.after[id]) {
    for (const Place earlier : timeline_.places_of(other)) limit = std::max(limit, earlier);
  }
  return limit;
}

Place Moves::later_limit(Place place) const {
  const ActionId id = timeline_.action_at(place);
  Place limit = timeline_.end();
  for (const BufferId buffer : graph_.makes[id]) {
    const auto& events = timeline_.events(buffer);
    const std::size_t next = timeline_.event_from(buffer, place) + 1;
    if (next < events.size()) limit = std::min<Place>(limit, events[next].place);
  }
  for (const ActionId other : graph_.before[id]) {
    for (const Place later : timeline_.places_of(other)) limit = std::min(limit, later);
  }
  return limit;
}

/// The first free place from `from` towards `limit`, which it does not reach; 0 if there is none.
Place Moves::free_place(Place from, Place limit) const {
  while (from != limit && !timeline_.is_free(from)) from = from < limit ? from + 1 : from - 1;
  return from == limit ? 0 : from;
}

bool Moves::shift(Place place, Place target, int pushes) {
  pushes_left_ = pushes;
  return push(place, target, target > place) != 0;
}

/// Where the step came to rest, or 0.
Place Moves::push(Place place, Place target, bool later) {
  for (;;) {
    const Place limit = later ? later_limit(place) : earlier_limit(place);
    if (later ? limit > target : limit < target) break;
    if (--pushes_left_ < 0) return 0;
    const Place pushed = push(limit, target, later);
    if (pushed == 0) return 0;
    target = later ? pushed - 1 : pushed + 1;
  }
  target = free_place(target, place);
  if (target == 0) return 0;
  const ActionId id = timeline_.action_at(place);
  timeline_.erase(place);
  timeline_.insert(target, id);
  return target;
}

bool Moves::is_idle(BufferId buffer, Place place) const {
  const auto& events = timeline_.events(buffer);
  const std::size_t next = timeline_.event_from(buffer, place);
  return next > 0 && next < events.size() && events[next].makes == 0 && events[next].place > place;
}

/// Adds a replay or a fetch as late as it can before `place`, and sets `place` to it.
bool Moves::add_before(Place& place, ActionId action) {
  for (const ActionId writer : graph_.before[action]) place = std::min(place, timeline_.places_of(writer)[0]);
  const Place run = timeline_.places_of(graph_.actions[action].run)[0];
  place = place > run ? free_place(place - 1, run) : 0;
  if (place != 0) timeline_.insert(place, action);
  return place != 0;
}

bool Moves::is_worth_replaying(BufferId buffer, double seconds_per_byte) {
  const Buffer& entry = graph_.buffers[buffer];
  if (entry.replay == kNone) return false;
  const double worth = seconds_per_byte * static_cast<double>(entry.bytes);
  return random_.fraction() * (worth + 0.5 * graph_.actions[entry.replay].seconds) < 0.9 * worth;
}

bool Moves::evict(BufferId buffer, Place place, double seconds_per_byte, double most_seconds) {
  constexpr int kMostReplays = 48;
  Place next = timeline_.events(buffer)[timeline_.event_from(buffer, place)].place;
  // Replays are numbered in the program's order, so taking the last first puts operands ahead of readers.
  pending_ = {graph_.buffers[buffer].replay};
  for (int count = 0; !pending_.empty(); ++count) {
    const auto last = std::ranges::max_element(pending_);
    const ActionId replay = *last;
    std::erase(pending_, replay);
    most_seconds -= graph_.actions[replay].seconds;
    if (most_seconds < 0 || count == kMostReplays || !add_before(next, replay) || next < place) return false;
    for (const BufferId operand : graph_.reads[replay]) {
      // Only an operand that this replay alone holds across `place` is a new burden there.
      const auto& events = timeline_.events(operand);
      const std::size_t at = timeline_.event_from(operand, next);
      const bool is_burden =
          events[at - 1].place < place && (at + 1 == events.size() || events[at + 1].makes != 0);
      if (is_burden && is_worth_replaying(operand, seconds_per_byte))
        pending_.push_back(graph_.buffers[operand].replay);
    }
  }
  return true;
}

bool Moves::offload(BufferId buffer, Place place) {
  Place next = timeline_.events(buffer)[timeline_.event_from(buffer, place)].place;
  return add_before(next, graph_.buffers[buffer].fetch);
}

bool Moves::is_unread(Place place) const {
  return std::ranges::all_of(graph_.makes[timeline_.action_at(place)], [&](BufferId buffer) {
    const auto& events = timeline_.events(buffer);
    const std::size_t next = timeline_.event_from(buffer, place) + 1;
    return next == events.size() || events[next].makes != 0;
  });
}

void Moves::remove(Place place) {
  for (pending_ = {place}; !pending_.empty();) {
    const Place gone = pending_.back();
    pending_.pop_back();
    if (timeline_.is_free(gone)) continue;
    const ActionId id = timeline_.action_at(gone);
    const Place run = timeline_.places_of(graph_.actions[id].run)[0];
    const bool was_idle_run = gone == place && is_unread(run);
    timeline_.erase(gone);
    // A run whose results nobody read can take the place of its replay.
    if (was_idle_run && later_limit(run) > gone) shift(run, gone, 0);
    for (const BufferId operand : graph_.reads[id]) {
      const Place maker = maker_of(operand, gone);
      if (!graph_.actions[timeline_.action_at(maker)].is_run() && is_unread(maker)) pending_.push_back(maker);
    }
  }
}

}  // namespace graphopt::plan
