#include "plan/search/timeline.hpp"

#include <bit>

#include "plan/search/numerics.hpp"

namespace graphopt::plan {

Timeline::Timeline(const Graph& graph, const Order& order, double softness)
    : graph_(graph),
      softness_(softness),
      sharpness_(1 / softness),
      points_(graph.actions.size()),
      events_(graph.buffers.size()) {
  reset(order);
}

void Timeline::reset(const Order& order) {
  const auto leaves = static_cast<std::uint32_t>((order.size() + 1) * kSpacing / kLeaf + 1);
  leaves_ = std::bit_ceil(leaves);
  cells_.resize(std::size_t{leaves} * kLeaf);
  used_.assign(leaves, 0);
  tree_.assign(std::size_t{2} * leaves_, {});
  steps_.clear();
  for (std::vector<ProgramPoint>& points : points_) points.clear();
  for (std::vector<Event>& events : events_) events.clear();
  totals_ = {};

  is_recording_ = false;
  for (ProgramPoint at = 0; at < order.size(); ++at) edit({(at + 1) * kSpacing, order[at]}, true);
  is_recording_ = true;
  for (std::uint32_t leaf = 0; leaf < leaves; ++leaf) tree_[leaves_ + leaf] = span_of_leaf(leaf);
  for (std::size_t i = leaves_; i-- > 1;) tree_[i] = joined(tree_[2 * i], tree_[2 * i + 1]);
  commit();
}

Order Timeline::order_of(std::vector<Entry> steps) {
  std::ranges::sort(steps, {}, &Entry::point);
  Order order;
  order.reserve(steps.size());
  for (const Entry step : steps) order.push_back(step.action);
  return order;
}

void Timeline::insert(ProgramPoint point, ActionId action) { edit({point, action}, true); }
void Timeline::erase(ProgramPoint point) { edit({point, cells_[point].action}, false); }

void Timeline::edit(Entry entry, bool inserts) {
  const auto [point, id] = entry;
  const Action& action = graph_.actions[id];
  Cell& cell = cells_[point];
  std::vector<ProgramPoint>& points = points_[id];
  if (inserts) {
    cell = {action.scratch, id, static_cast<std::uint32_t>(steps_.size())};
    steps_.push_back(entry);
    points.push_back(point);
  } else {
    cells_[steps_.back().point].index = cell.index;
    steps_[cell.index] = steps_.back();
    steps_.pop_back();
    *std::ranges::find(points, point) = points.back();
    points.pop_back();
  }
  used_[point / kLeaf] ^= std::uint64_t{1} << point % kLeaf;
  if (is_recording_) edits_.emplace_back(entry, inserts);
  touch(point);
  for (const BufferId buffer : graph_.reads[id]) note(buffer, {point, 0}, inserts);
  for (const BufferId buffer : graph_.makes[id]) note(buffer, {point, 1}, inserts);

  if (action.is_fetch()) {
    const std::int64_t bytes = inserts ? action.allocates : -action.allocates;
    totals_.fetched_bytes += bytes;
    if (points.size() == (inserts ? 1U : 0U)) totals_.host_bytes += bytes;
  } else if (!action.is_run()) {
    totals_.replay_seconds += inserts ? action.seconds : -action.seconds;
    totals_.fetched_bytes += inserts ? action.link.fetched : -action.link.fetched;
  }
}

// A copy is freed at each event after which the buffer is made again, or never read.
void Timeline::note(BufferId buffer, Event event, bool inserts) {
  std::vector<Event>& events = events_[buffer];
  const std::size_t at = event_from(buffer, event.point);
  const auto position = events.begin() + static_cast<std::ptrdiff_t>(at);
  const std::size_t next = inserts ? at : at + 1;
  const bool is_last = next == events.size() || events[next].makes != 0;
  const std::int64_t bytes = graph_.buffers[buffer].is_output ? 0 : graph_.buffers[buffer].bytes;
  if (is_last && inserts) cells_[event.point].freed += bytes;
  if (at > 0 && bytes > 0 && is_last != (event.makes != 0))
    free_at(events[at - 1].point, is_last == inserts ? -bytes : bytes);
  if (inserts) {
    events.insert(position, event);
  } else {
    events.erase(position);
  }
  ++work_;
}

void Timeline::free_at(ProgramPoint point, std::int64_t bytes) {
  cells_[point].freed += bytes;
  touch(point);
}

void Timeline::touch(ProgramPoint point) {
  if (is_recording_) touched_.push_back(leaves_ + point / kLeaf);
}

double Timeline::weight(std::int64_t below_peak) const {
  return power_of_two(-sharpness_ * static_cast<double>(below_peak));
}

Timeline::Span Timeline::joined(const Span& first, const Span& second) const {
  const std::int64_t lead = first.peak - (first.change + second.peak);
  const double share = weight(std::abs(lead));
  return {first.change + second.change, lead >= 0 ? first.peak : first.peak - lead,
          lead >= 0 ? first.sum_exp + share * second.sum_exp : share * first.sum_exp + second.sum_exp};
}

Timeline::Span Timeline::span_of_leaf(std::uint32_t leaf) const {
  Span span;
  for (std::uint64_t bits = used_[leaf]; bits != 0; bits &= bits - 1) {
    const Cell& cell = cells_[leaf * kLeaf + static_cast<ProgramPoint>(std::countr_zero(bits))];
    const std::int64_t allocates = graph_.actions[cell.action].allocates;
    span = joined(span, {allocates - cell.freed, allocates, 1});
  }
  return span;
}

void Timeline::measure() {
  std::ranges::sort(touched_);
  for (bool are_leaves = true; !touched_.empty(); are_leaves = false) {
    std::size_t parents = 0;
    std::uint32_t previous = 0;
    for (const std::size_t i : touched_) {
      if (i == previous) continue;
      previous = static_cast<std::uint32_t>(i);
      old_spans_.emplace_back(previous, tree_[i]);
      tree_[i] = are_leaves ? span_of_leaf(previous - leaves_) : joined(tree_[2 * i], tree_[2 * i + 1]);
      if (i > 1) touched_[parents++] = previous / 2;
      work_ += are_leaves ? 3 : 1;
    }
    touched_.resize(parents);
  }
}

void Timeline::commit() {
  edits_.clear();
  touched_.clear();
  old_spans_.clear();
  old_totals_ = totals_;
}

void Timeline::rollback() {
  is_recording_ = false;
  std::for_each(edits_.rbegin(), edits_.rend(), [&](const auto& done) { edit(done.first, !done.second); });
  is_recording_ = true;
  std::for_each(old_spans_.rbegin(), old_spans_.rend(),
                [&](const auto& old) { tree_[old.first] = old.second; });
  totals_ = old_totals_;
  commit();
}

double Timeline::soft_peak() const {
  return static_cast<double>(peak()) + softness_ * log_two(tree_[1].sum_exp);
}

ProgramPoint Timeline::sample_near_peak(double fraction) const {
  std::size_t i = 1;
  while (i < leaves_) {
    const Span& first = tree_[2 * i];
    const double share = first.sum_exp * weight(tree_[i].peak - first.peak) / tree_[i].sum_exp;
    const bool goes_first = fraction < share || tree_[2 * i + 1].sum_exp == 0;
    fraction = goes_first ? fraction / share : (fraction - share) / (1 - share);
    i = goes_first ? 2 * i : 2 * i + 1;
  }
  const auto leaf = static_cast<ProgramPoint>(i - leaves_);
  ProgramPoint chosen = 0;
  std::int64_t live = 0;
  fraction *= tree_[i].sum_exp;
  for (std::uint64_t bits = used_[leaf]; bits != 0 && fraction >= 0; bits &= bits - 1) {
    chosen = leaf * kLeaf + static_cast<ProgramPoint>(std::countr_zero(bits));
    live += graph_.actions[cells_[chosen].action].allocates;
    fraction -= weight(tree_[i].peak - live);
    live -= cells_[chosen].freed;
  }
  return chosen;
}

ProgramPoint Timeline::step_after(ProgramPoint point) const {
  std::size_t leaf = point / kLeaf;
  std::uint64_t bits = used_[leaf] & ~std::uint64_t{1} << point % kLeaf;
  while (bits == 0 && ++leaf < used_.size()) bits = used_[leaf];
  return bits == 0
             ? end()
             : static_cast<ProgramPoint>(leaf * kLeaf) + static_cast<ProgramPoint>(std::countr_zero(bits));
}

ProgramPoint Timeline::step_before(ProgramPoint point) const {
  std::size_t leaf = point / kLeaf;
  std::uint64_t bits = used_[leaf] & ((std::uint64_t{1} << point % kLeaf) - 1);
  while (bits == 0 && leaf > 0) bits = used_[--leaf];
  return bits == 0 ? 0
                   : static_cast<ProgramPoint>(leaf * kLeaf + kLeaf - 1) -
                         static_cast<ProgramPoint>(std::countl_zero(bits));
}

}  // namespace graphopt::plan
