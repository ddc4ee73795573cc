#include "plan/search/annealing.hpp"

#include "plan/search/moves.hpp"

namespace graphopt::plan {
namespace {

constexpr std::uint64_t kEpochs = 200;
constexpr double kLastHeatExponent = -8;
constexpr double kExcessWeight =
    2;  // of a byte over the budget, beside at most 1 for any byte of the soft peak

// The geometric mean of the buffers' sizes, each weighted by the root of its size.
double typical_bytes(const Graph& graph) {
  double weights = 0;
  double logarithms = 0;
  for (const Buffer& buffer : graph.buffers) {
    if (buffer.bytes == 0) continue;
    const double logarithm = log_two(static_cast<double>(buffer.bytes));
    weights += power_of_two(logarithm / 2);
    logarithms += power_of_two(logarithm / 2) * logarithm;
  }
  return weights > 0 ? power_of_two(logarithms / weights) : 1;
}

// Twice as much as can be offloaded is on offer, which leaves the search a choice.
std::vector<bool> choose_offloadable(const Graph& graph, const Link& link) {
  std::vector<std::pair<ActionId, BufferId>> waits;
  for (BufferId id = 0; id < graph.buffers.size(); ++id) {
    if (graph.buffers[id].fetch == kNone) continue;
    ActionId last = graph.buffers[id].run;
    for (const ActionId reader : graph.readers[id]) last = std::max(last, graph.actions[reader].run);
    waits.emplace_back(last - graph.buffers[id].run, id);
  }
  std::ranges::sort(waits, std::greater());
  const double hidden_bytes = link.only_long_waits ? link.hidden_seconds / link.seconds_per_byte : 0;
  double room = std::min(2 * static_cast<double>(link.host_bytes), hidden_bytes);
  std::vector<bool> offloadable(graph.buffers.size());
  for (const auto& [wait, id] : waits) {
    offloadable[id] = !link.only_long_waits || room > 0;
    room -= static_cast<double>(graph.buffers[id].bytes);
  }
  return offloadable;
}

class Annealer {
 public:
  Annealer(const Graph& graph, const Goal& goal, const Plan& start, const Cooling& cooling)
      : graph_(graph),
        goal_(goal),
        cooling_(cooling),
        unit_(typical_bytes(graph)),
        random_(cooling.seed),
        timeline_(graph, start.order, unit_ / 2),
        moves_(graph, timeline_, random_),
        offloadable_(choose_offloadable(graph, goal.link)),
        best_(start),
        price_(start.seconds_per_byte) {
    for (BufferId id = 0; id < graph.buffers.size(); ++id) {
      const Buffer& buffer = graph.buffers[id];
      const bool matters = static_cast<double>(buffer.bytes) * 64 >= unit_ || graph.buffers.size() < 256;
      if (matters && buffer.bytes > 0 && (buffer.replay != kNone || offloadable_[id]))
        evictable_.push_back(id);
    }
    double seconds = 0;
    for (ActionId run = 0; run < graph.runs; ++run) seconds += graph.actions[run].seconds;
    const double even_price =
        std::max(seconds, 1e-12) / static_cast<double>(std::max<std::int64_t>(start.peak, 1));
    least_price_ = even_price * 1e-5;
    most_price_ = even_price * 1e3;
    if (price_ <= 0) price_ = even_price / 8;
  }

  Plan run() && {
    best_.seconds = seconds();
    for (std::uint64_t epoch = 0; epoch < kEpochs && !is_optimal(); ++epoch) {
      const double progress = static_cast<double>(epoch) / kEpochs;
      const double first = log_two(cooling_.heat);
      temperature_ = unit_ * power_of_two(first + (kLastHeatExponent - first) * progress);
      pressure_ = 1 - 0.7 * progress;
      const double within_budget = run_epoch(cooling_.work * (epoch + 1) / kEpochs);
      // The price of memory settles where the plan is within its budget about half of the time.
      price_ = std::clamp(price_ * power_of_two(0.4 * (0.5 - within_budget)), least_price_, most_price_);
      if (kept_ > timeline_.steps().size() / 2) {
        timeline_.reset(Timeline::order_of(timeline_.steps()));
        kept_ = 0;
      }
    }
    if (!best_steps_.empty()) best_.order = Timeline::order_of(std::move(best_steps_));
    best_.seconds_per_byte = price_;
    return std::move(best_);
  }

 private:
  [[nodiscard]] bool is_optimal() const {
    return best_.peak <= goal_.budget && best_.seconds <= goal_.least_seconds;
  }

  [[nodiscard]] double seconds() const {
    const double replays =
        timeline_.steps().size() == graph_.runs ? 0 : timeline_.replay_seconds();  // free of rounding
    return replays + goal_.link.seconds_for(timeline_.fetched_bytes() + timeline_.host_bytes());
  }

  // In bytes. The soft peak shows which way is down even where the peak itself does not move.
  [[nodiscard]] double energy() const {
    const auto excess = static_cast<double>(std::max<std::int64_t>(0, timeline_.peak() - goal_.budget));
    return seconds() / price_ + pressure_ * timeline_.soft_peak() + kExcessWeight * excess;
  }

  /// The share of the time for which the plan was within its budget.
  double run_epoch(std::uint64_t until_work) {
    constexpr std::uint64_t kWorkOfATry = 8;
    double energy_now = energy();
    double tries = 1e-9;
    double within_budget = 0;
    for (; timeline_.work() + kWorkOfATry * tries_ < until_work && !is_optimal(); ++tries_) {
      allowance_ = -temperature_ * log_two(random_.fraction());
      bool is_kept = propose() && timeline_.host_bytes() <= goal_.link.host_bytes;
      if (is_kept) {
        timeline_.measure();
        note_if_best();
        const double proposed = energy();
        is_kept = proposed <= energy_now + allowance_;
        if (is_kept) energy_now = proposed;
      }
      is_kept ? timeline_.keep() : timeline_.undo();
      kept_ += is_kept ? 1 : 0;
      ++tries;
      within_budget += timeline_.peak() <= goal_.budget ? 1 : 0;
    }
    return within_budget / tries;
  }

  void note_if_best() {
    // Sums drift by their rounding, which must not pass for progress.
    if (!Plan{{}, timeline_.peak(), seconds() * (1 + 1e-9)}.is_better(best_, goal_.budget)) return;
    best_.peak = timeline_.peak();
    best_.seconds = seconds();
    best_steps_ = timeline_.steps();
  }

  bool propose() {
    const std::uint32_t choice = random_.below(100);
    if (choice < 60) return shift();
    if (choice < 80) return evict(place_to_relieve(), 0);
    const double before = seconds();
    const ActionId removed = remove();
    if (removed == kNone || random_.percent(40)) return removed != kNone;
    const Place place = place_to_relieve();
    const BufferId same = random_.one_of(graph_.makes[removed]);
    if (random_.percent(50))
      return moves_.is_idle(same, place) && evict_with_siblings(same, place, before - seconds());
    return evict(place, before - seconds());
  }

  Place place_to_relieve() {
    return random_.percent(90) ? timeline_.crowded_place(random_.fraction())
                               : random_.one_of(timeline_.steps()).place;
  }

  /// From one step up to `most`, with each order of magnitude as likely as any other.
  Place distance(double most) {
    return static_cast<Place>(
        Timeline::kSpacing *
        power_of_two(random_.fraction() * log_two(std::max(2.0, most / Timeline::kSpacing))));
  }

  Place step_to_shift() {
    if (!random_.percent(50)) return random_.one_of(timeline_.steps()).place;
    const Place crowded = timeline_.crowded_place(random_.fraction());
    const Place offset = random_.below(distance(timeline_.end() / 4.0));
    return random_.percent(50) ? timeline_.step_before(crowded - std::min(crowded, offset) + 1)
                               : timeline_.step_after(std::min(timeline_.end(), crowded + offset));
  }

  bool shift() {
    const Place place = step_to_shift();
    if (place == 0 || place == timeline_.end()) return false;
    const bool later = random_.percent(50);
    const Place limit = later ? moves_.later_limit(place) : moves_.earlier_limit(place);
    const Place room = (later ? limit - place : place - limit) - 1;
    const bool pushes = random_.percent(30);
    Place length = random_.percent(25) ? room - std::min(room, random_.below(Timeline::kSpacing / 2))
                                       : random_.below(room + 1);
    if (pushes) length = room + distance(64.0 * Timeline::kSpacing);
    if (length >= (later ? timeline_.end() - place : place)) return false;
    const Place target = later ? place + length : place - length;
    const bool passes_a_step =
        later ? timeline_.step_after(place) < target : timeline_.step_before(place) > target;
    return passes_a_step && moves_.shift(place, target, pushes ? 4 : 0);
  }

  bool evict(Place place, double seconds_saved) {
    for (int attempt = 0; attempt < 8 && !evictable_.empty(); ++attempt) {
      const BufferId buffer = random_.one_of(evictable_);
      if (moves_.is_idle(buffer, place)) return evict_with_siblings(buffer, place, seconds_saved);
    }
    return false;
  }

  // Holding an operand for one replay pays better if its other readers are replayed too.
  bool evict_with_siblings(BufferId id, Place place, double seconds_saved) {
    for (;;) {
      const Buffer& buffer = graph_.buffers[id];
      if (offloadable_[id] && (buffer.replay == kNone || random_.percent(40)))
        return moves_.offload(id, place);
      if (buffer.replay == kNone) return false;
      const double most_gain =
          (pressure_ + kExcessWeight) * static_cast<double>(graph_.actions[buffer.replay].allocates);
      if (!moves_.evict(id, place, price_, seconds_saved + price_ * (most_gain + allowance_))) return false;
      if (graph_.reads[buffer.replay].empty() || !random_.percent(50)) return true;
      const auto siblings =
          graph_.makes[random_.one_of(graph_.readers[random_.one_of(graph_.reads[buffer.replay])])];
      if (siblings.empty()) return true;
      id = random_.one_of(siblings);
      if (graph_.buffers[id].replay == kNone || !moves_.is_idle(id, place)) return true;
    }
  }

  /// The action of which a step was removed, or kNone.
  ActionId remove() {
    if (timeline_.steps().size() == graph_.runs) return kNone;
    for (int attempt = 0; attempt < 32; ++attempt) {
      const auto [place, action] = random_.one_of(timeline_.steps());
      if (action < graph_.runs) continue;
      moves_.remove(place);
      while (!graph_.reads[action].empty() && random_.percent(40)) {
        const ActionId sibling = random_.one_of(graph_.readers[random_.one_of(graph_.reads[action])]);
        if (sibling >= graph_.runs && !timeline_.places_of(sibling).empty())
          moves_.remove(random_.one_of(timeline_.places_of(sibling)));
      }
      return action;
    }
    return kNone;
  }

  const Graph& graph_;
  const Goal& goal_;
  const Cooling& cooling_;
  double unit_;
  Random random_;
  Timeline timeline_;
  Moves moves_;
  std::vector<bool> offloadable_;
  std::vector<BufferId> evictable_;
  Plan best_;
  std::vector<Timeline::Entry> best_steps_;  ///< Stands for the order of `best_`, if not empty.
  double price_;                             ///< Of a byte, in seconds.
  double least_price_ = 0;
  double most_price_ = 0;
  double temperature_ = 0;
  double pressure_ = 0;
  double allowance_ = 0;  ///< By how much the move being tried may raise the energy.
  std::uint64_t tries_ = 0;
  std::size_t kept_ = 0;  ///< Moves, since the steps were last spread evenly.
};

}  // namespace

Plan anneal(const Graph& graph, const Goal& goal, const Plan& start, const Cooling& cooling) {
  return Annealer(graph, goal, start, cooling).run();
}

}  // namespace graphopt::plan
