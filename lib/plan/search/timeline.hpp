#pragma once

// A plan that can be edited a step at a time, with its peak known after each edit in logarithmic time.

#include <algorithm>

#include "plan/search/graph.hpp"

namespace graphopt::plan {

/// A point in time. Steps are spread out over the places, so that there is room between them.
using Place = std::uint32_t;

class Timeline {
 public:
  /// The places between two steps, when they are evenly spread.
  static constexpr Place kSpacing = 16;

  /// In the soft peak, a step that is `softness` bytes below the peak counts half.
  Timeline(const Graph& graph, const Order& order, double softness);

  /// Starts again from `order`, evenly spread.
  void reset(const Order& order);

  struct Entry {
    Place place;
    ActionId action;
  };
  [[nodiscard]] const std::vector<Entry>& steps() const { return steps_; }  ///< In no order.
  static Order order_of(std::vector<Entry> steps);

  void insert(Place place, ActionId action);
  void erase(Place place);

  /// Brings the peaks up to date with the edits, which must then be kept or undone.
  void measure();
  void keep();
  void undo();

  [[nodiscard]] std::int64_t peak() const { return tree_[1].peak; }

  /// A little above the peak, and the more so the more steps come close to it.
  [[nodiscard]] double soft_peak() const;

  /// A place near the peak, by the weights of the soft peak. `fraction` is a random number below 1.
  [[nodiscard]] Place crowded_place(double fraction) const;

  [[nodiscard]] double replay_seconds() const { return totals_.replay_seconds; }
  [[nodiscard]] std::int64_t fetched_bytes() const { return totals_.fetched_bytes; }
  [[nodiscard]] std::int64_t host_bytes() const { return totals_.host_bytes; }
  [[nodiscard]] std::uint64_t work() const { return work_; }

  /// Places 0 and `end()` are never used.
  [[nodiscard]] Place end() const { return static_cast<Place>(cells_.size() - 1); }
  [[nodiscard]] bool is_free(Place place) const { return (used_[place / kLeaf] >> place % kLeaf & 1) == 0; }
  [[nodiscard]] ActionId action_at(Place place) const { return cells_[place].action; }
  [[nodiscard]] const std::vector<Place>& places_of(ActionId action) const { return places_[action]; }

  /// The nearest step after or before `place`; `end()` or 0 if there is none.
  [[nodiscard]] Place step_after(Place place) const;
  [[nodiscard]] Place step_before(Place place) const;

  /// A step that makes or reads a buffer.
  struct Event {
    Place place : 31;
    Place makes : 1;
  };
  [[nodiscard]] const std::vector<Event>& events(BufferId buffer) const { return events_[buffer]; }

  /// The position in `events` of the first one at or after `place`.
  [[nodiscard]] std::size_t event_from(BufferId buffer, Place place) const {
    const std::vector<Event>& list = events_[buffer];
    if (list.size() > 8)
      return static_cast<std::size_t>(
          std::partition_point(list.begin(), list.end(), [&](Event event) { return event.place < place; }) -
          list.begin());
    std::size_t at = 0;
    for (const Event event : list) at += event.place < place ? 1 : 0;
    return at;
  }

 private:
  static constexpr Place kLeaf = 64;

  struct Cell {
    std::int64_t freed = 0;  ///< After this step.
    ActionId action = kNone;
    std::uint32_t index = 0;  ///< In `steps_`.
  };

  /// A stretch of time, with bytes counted from its start.
  struct Span {
    std::int64_t change = 0;
    std::int64_t peak = -(std::int64_t{1} << 60);
    double crowd = 0;  ///< Its steps, each weighted by how close it comes to `peak`.
  };

  struct Totals {
    double replay_seconds = 0;
    std::int64_t fetched_bytes = 0;
    std::int64_t host_bytes = 0;
  };

  void edit(Entry entry, bool inserts);
  void note(BufferId buffer, Event event, bool inserts);
  void free_at(Place place, std::int64_t bytes);
  void touch(Place place);
  [[nodiscard]] double weight(std::int64_t below_peak) const;
  [[nodiscard]] Span joined(const Span& first, const Span& second) const;
  [[nodiscard]] Span span_of_leaf(std::uint32_t leaf) const;

  const Graph& graph_;
  double softness_;
  double sharpness_;
  std::vector<Cell> cells_;
  std::vector<std::uint64_t> used_;  ///< A bit for each place.
  std::vector<Span> tree_;  ///< Span i is made of spans 2i and 2i + 1; the leaves start at `leaves_`.
  std::uint32_t leaves_ = 0;
  std::vector<Entry> steps_;
  std::vector<std::vector<Place>> places_;
  std::vector<std::vector<Event>> events_;
  Totals totals_;
  std::uint64_t work_ = 0;

  // Since the last `keep` or `undo`.
  std::vector<std::pair<Entry, bool>> edits_;
  std::vector<std::uint32_t> touched_;
  std::vector<std::pair<std::uint32_t, Span>> old_spans_;
  Totals old_totals_;
  bool is_recording_ = true;
};

}  // namespace graphopt::plan
