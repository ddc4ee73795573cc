#pragma once

// The incremental form of `memory_of`: a plan that is edited a step at a time, with a segment tree over time
// that gives its peak after each edit in logarithmic time.

#include <algorithm>

#include "plan/graph.hpp"

namespace graphopt::plan {

/// A point in time. Steps are spread out over the points, so that there is room between them.
using ProgramPoint = std::uint32_t;

class Timeline {
 public:
  /// The points between two steps, when they are evenly spread.
  static constexpr ProgramPoint kSpacing = 16;

  /// In the soft peak, a step that is `softness` bytes below the peak counts half.
  Timeline(const Graph& graph, const Order& order, double softness);

  /// Starts again from `order`, evenly spread.
  void reset(const Order& order);

  struct Entry {
    ProgramPoint point;
    ActionId action;
  };
  [[nodiscard]] const std::vector<Entry>& steps() const { return steps_; }  ///< In no order.
  static Order order_of(std::vector<Entry> steps);

  void insert(ProgramPoint point, ActionId action);
  void erase(ProgramPoint point);

  /// Brings the peaks up to date with the edits, which must then be committed or rolled back.
  void measure();
  void commit();
  void rollback();

  [[nodiscard]] std::int64_t peak() const { return tree_[1].peak; }

  /// Log-sum-exp of memory: a smooth upper bound on the peak.
  [[nodiscard]] double soft_peak() const;

  /// Samples a step with the softmax weights of its memory. `fraction` is a random number below 1.
  [[nodiscard]] ProgramPoint sample_near_peak(double fraction) const;

  [[nodiscard]] double replay_seconds() const { return totals_.replay_seconds; }
  [[nodiscard]] std::int64_t fetched_bytes() const { return totals_.fetched_bytes; }
  [[nodiscard]] std::int64_t host_bytes() const { return totals_.host_bytes; }
  [[nodiscard]] std::uint64_t work() const { return work_; }

  /// Points 0 and `end()` are never used.
  [[nodiscard]] ProgramPoint end() const { return static_cast<ProgramPoint>(cells_.size() - 1); }
  [[nodiscard]] bool is_free(ProgramPoint point) const {
    return (used_[point / kLeaf] >> point % kLeaf & 1) == 0;
  }
  [[nodiscard]] ActionId action_at(ProgramPoint point) const { return cells_[point].action; }
  [[nodiscard]] const std::vector<ProgramPoint>& points_of(ActionId action) const { return points_[action]; }

  /// The nearest step after or before `point`; `end()` or 0 if there is none.
  [[nodiscard]] ProgramPoint step_after(ProgramPoint point) const;
  [[nodiscard]] ProgramPoint step_before(ProgramPoint point) const;

  /// A step that makes or reads a buffer.
  struct Event {
    ProgramPoint point : 31;
    ProgramPoint makes : 1;
  };
  [[nodiscard]] const std::vector<Event>& events(BufferId buffer) const { return events_[buffer]; }

  /// The position in `events` of the first one at or after `point`.
  [[nodiscard]] std::size_t event_from(BufferId buffer, ProgramPoint point) const {
    const std::vector<Event>& list = events_[buffer];
    if (list.size() > 8)
      return static_cast<std::size_t>(
          std::partition_point(list.begin(), list.end(), [&](Event event) { return event.point < point; }) -
          list.begin());
    std::size_t at = 0;
    for (const Event event : list) at += event.point < point ? 1 : 0;
    return at;
  }

 private:
  static constexpr ProgramPoint kLeaf = 64;

  struct Cell {
    std::int64_t freed = 0;  ///< After this step.
    ActionId action = kNone;
    std::uint32_t index = 0;  ///< In `steps_`.
  };

  /// A node of the segment tree: a stretch of time, with bytes counted from its start.
  struct Span {
    std::int64_t change = 0;
    std::int64_t peak = -(std::int64_t{1} << 60);
    double sum_exp = 0;  ///< Over its steps, of 2^((memory - peak) / softness).
  };

  struct Totals {
    double replay_seconds = 0;
    std::int64_t fetched_bytes = 0;
    std::int64_t host_bytes = 0;
  };

  void edit(Entry entry, bool inserts);
  void note(BufferId buffer, Event event, bool inserts);
  void free_at(ProgramPoint point, std::int64_t bytes);
  void touch(ProgramPoint point);
  [[nodiscard]] double weight(std::int64_t below_peak) const;
  [[nodiscard]] Span joined(const Span& first, const Span& second) const;
  [[nodiscard]] Span span_of_leaf(std::uint32_t leaf) const;

  const Graph& graph_;
  double softness_;
  double sharpness_;
  std::vector<Cell> cells_;
  std::vector<std::uint64_t> used_;  ///< A bit for each point.
  std::vector<Span> tree_;  ///< Span i is made of spans 2i and 2i + 1; the leaves start at `leaves_`.
  std::uint32_t leaves_ = 0;
  std::vector<Entry> steps_;
  std::vector<std::vector<ProgramPoint>> points_;
  std::vector<std::vector<Event>> events_;
  Totals totals_;
  std::uint64_t work_ = 0;

  // Since the last `commit` or `rollback`.
  std::vector<std::pair<Entry, bool>> edits_;
  std::vector<std::uint32_t> touched_;
  std::vector<std::pair<std::uint32_t, Span>> old_spans_;
  Totals old_totals_;
  bool is_recording_ = true;
};

}  // namespace graphopt::plan
