#include <array>

#include "plan/search/moves.hpp"
#include "plan/search/search.hpp"
#include "support/parallel.hpp"

namespace graphopt::plan {
namespace {

constexpr std::uint64_t kEpochs = 200;
constexpr double kLastTemperatureExponent = -8;
constexpr double kExcessWeight = 2;  // of a byte over the budget; a byte of the soft peak weighs at most 1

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

// The buffers that the search may offload: all, or those that wait longest for their last reader, up to twice
// what the host holds so that there is a choice.
std::vector<bool> choose_offloadable(const Graph& graph, const TransferModel& link) {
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
  Annealer(const Graph& graph, const Goal& goal, const Plan& start, std::uint64_t seed)
      : graph_(graph),
        goal_(goal),
        unit_(typical_bytes(graph)),
        random_(seed),
        timeline_(graph, start.order, unit_ / 2),
        moves_(graph, timeline_, random_),
        offloadable_(choose_offloadable(graph, goal.transfers)),
        best_(start),
        price_(start.seconds_per_byte) {
    for (BufferId id = 0; id < graph.buffers.size(); ++id) {
      const Buffer& buffer = graph.buffers[id];
      const bool matters = static_cast<double>(buffer.bytes) * 64 >= unit_ || graph.buffers.size() < 256;
      if (matters && buffer.bytes > 0 && (buffer.replay != kNone || offloadable_[id]))
        evictable_.push_back(id);
    }
    const double even_price =
        std::max(seconds_of_runs(graph), 1e-12) / static_cast<double>(std::max<std::int64_t>(start.peak, 1));
    least_price_ = even_price * 1e-5;
    most_price_ = even_price * 1e3;
    if (price_ <= 0) price_ = even_price / 8;
  }

  /// `work` counts edits of the timeline, which take some tens of nanoseconds each. The temperature is in
  /// typical buffers.
  Plan run(std::uint64_t work, double first_temperature) && {
    best_.seconds = seconds();
    for (std::uint64_t epoch = 0; epoch < kEpochs && !is_optimal(); ++epoch) {
      const double progress = static_cast<double>(epoch) / kEpochs;
      const double first = log_two(first_temperature);
      temperature_ = unit_ * power_of_two(first + (kLastTemperatureExponent - first) * progress);
      soft_peak_weight_ = 1 - 0.7 * progress;
      const double within_budget = run_epoch(work * (epoch + 1) / kEpochs);
      // The price is a Lagrange multiplier, adapted until the plan is within its budget half of the time.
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
    return replays + goal_.transfers.seconds_for(timeline_.fetched_bytes() + timeline_.host_bytes());
  }

  // The objective, in bytes. The soft peak gives it a slope even where a move leaves the peak as it is.
  [[nodiscard]] double energy() const {
    const auto excess = static_cast<double>(std::max<std::int64_t>(0, timeline_.peak() - goal_.budget));
    return seconds() / price_ + soft_peak_weight_ * timeline_.soft_peak() + kExcessWeight * excess;
  }

  /// The share of the time for which the plan was within its budget.
  double run_epoch(std::uint64_t until_work) {
    constexpr std::uint64_t kWorkOfATry = 8;
    double energy_now = energy();
    double tries = 1e-9;
    double within_budget = 0;
    for (; timeline_.work() + kWorkOfATry * tries_ < until_work && !is_optimal(); ++tries_) {
      threshold_ = -temperature_ * log_two(random_.fraction());
      bool is_kept = propose() && timeline_.host_bytes() <= goal_.transfers.host_bytes;
      if (is_kept) {
        timeline_.measure();
        note_if_best();
        const double proposed = energy();
        is_kept = proposed <= energy_now + threshold_;
        if (is_kept) energy_now = proposed;
      }
      is_kept ? timeline_.commit() : timeline_.rollback();
      kept_ += is_kept ? 1 : 0;
      ++tries;
      within_budget += timeline_.peak() <= goal_.budget ? 1 : 0;
    }
    return within_budget / tries;
  }

  void note_if_best() {
    // The margin keeps the rounding error of the running sum from counting as an improvement.
    if (!Plan{{}, timeline_.peak(), seconds() * (1 + 1e-9)}.is_better(best_, goal_.budget)) return;
    best_.peak = timeline_.peak();
    best_.seconds = seconds();
    best_steps_ = timeline_.steps();
  }

  bool propose() {
    const std::uint32_t choice = random_.below(100);
    if (choice < 60) return shift();
    if (choice < 80) return evict(point_to_relieve(), 0);
    const double before = seconds();
    const ActionId removed = remove();
    if (removed == kNone || random_.percent(40)) return removed != kNone;
    const ProgramPoint point = point_to_relieve();
    const BufferId same = random_.one_of(graph_.makes[removed]);
    if (random_.percent(50))
      return moves_.is_live_through(same, point) && evict_with_siblings(same, point, before - seconds());
    return evict(point, before - seconds());
  }

  ProgramPoint point_to_relieve() {
    return random_.percent(90) ? timeline_.sample_near_peak(random_.fraction())
                               : random_.one_of(timeline_.steps()).point;
  }

  /// A log-uniform distance, from one step up to `most`.
  ProgramPoint distance(double most) {
    return static_cast<ProgramPoint>(
        Timeline::kSpacing *
        power_of_two(random_.fraction() * log_two(std::max(2.0, most / Timeline::kSpacing))));
  }

  ProgramPoint step_to_shift() {
    if (!random_.percent(50)) return random_.one_of(timeline_.steps()).point;
    const ProgramPoint near_peak = timeline_.sample_near_peak(random_.fraction());
    const ProgramPoint offset = random_.below(distance(timeline_.end() / 4.0));
    return random_.percent(50) ? timeline_.step_before(near_peak - std::min(near_peak, offset) + 1)
                               : timeline_.step_after(std::min(timeline_.end(), near_peak + offset));
  }

  bool shift() {
    const ProgramPoint point = step_to_shift();
    if (point == 0 || point == timeline_.end()) return false;
    const bool later = random_.percent(50);
    const ProgramPoint limit = later ? moves_.later_limit(point) : moves_.earlier_limit(point);
    const ProgramPoint room = (later ? limit - point : point - limit) - 1;
    const bool pushes = random_.percent(30);
    ProgramPoint length = random_.percent(25) ? room - std::min(room, random_.below(Timeline::kSpacing / 2))
                                              : random_.below(room + 1);
    if (pushes) length = room + distance(64.0 * Timeline::kSpacing);
    if (length >= (later ? timeline_.end() - point : point)) return false;
    const ProgramPoint target = later ? point + length : point - length;
    const bool passes_a_step =
        later ? timeline_.step_after(point) < target : timeline_.step_before(point) > target;
    return passes_a_step && moves_.shift(point, target, pushes ? 4 : 0);
  }

  bool evict(ProgramPoint point, double seconds_saved) {
    for (int attempt = 0; attempt < 8 && !evictable_.empty(); ++attempt) {
      const BufferId buffer = random_.one_of(evictable_);
      if (moves_.is_live_through(buffer, point)) return evict_with_siblings(buffer, point, seconds_saved);
    }
    return false;
  }

  // Holding an operand for one replay pays better if its other readers are replayed too.
  bool evict_with_siblings(BufferId id, ProgramPoint point, double seconds_saved) {
    for (;;) {
      const Buffer& buffer = graph_.buffers[id];
      if (offloadable_[id] && (buffer.replay == kNone || random_.percent(40)))
        return moves_.offload(id, point);
      if (buffer.replay == kNone) return false;
      const double most_gain =
          (soft_peak_weight_ + kExcessWeight) * static_cast<double>(graph_.actions[buffer.replay].allocates);
      if (!moves_.evict(id, point, price_, seconds_saved + price_ * (most_gain + threshold_))) return false;
      if (graph_.reads[buffer.replay].empty() || !random_.percent(50)) return true;
      const auto siblings =
          graph_.makes[random_.one_of(graph_.readers[random_.one_of(graph_.reads[buffer.replay])])];
      if (siblings.empty()) return true;
      id = random_.one_of(siblings);
      if (graph_.buffers[id].replay == kNone || !moves_.is_live_through(id, point)) return true;
    }
  }

  /// The action of which a step was removed, or kNone.
  ActionId remove() {
    if (timeline_.steps().size() == graph_.runs) return kNone;
    for (int attempt = 0; attempt < 32; ++attempt) {
      const auto [point, action] = random_.one_of(timeline_.steps());
      if (action < graph_.runs) continue;
      moves_.remove(point);
      while (!graph_.reads[action].empty() && random_.percent(40)) {
        const ActionId sibling = random_.one_of(graph_.readers[random_.one_of(graph_.reads[action])]);
        if (sibling >= graph_.runs && !timeline_.points_of(sibling).empty())
          moves_.remove(random_.one_of(timeline_.points_of(sibling)));
      }
      return action;
    }
    return kNone;
  }

  const Graph& graph_;
  const Goal& goal_;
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
  double soft_peak_weight_ = 0;
  double threshold_ = 0;  ///< Metropolis: by how much the move being tried may raise the energy.
  std::uint64_t tries_ = 0;
  std::size_t kept_ = 0;  ///< Moves, since the steps were last spread evenly.
};

}  // namespace

Plan anneal(const Graph& graph, const Goal& goal, const Plan& start, std::uint64_t round, double share) {
  if (graph.runs == 0) return start;
  // About a second's worth. Small graphs need less, and in large ones each edit misses the cache.
  const double runs = graph.runs;
  const double full_work = std::min(runs * (2e4 + 1e3 * runs), 2.5e7 / (1 + runs / 10'000));
  const bool is_near_bound = start.peak <= goal.budget && start.seconds <= 1.01 * goal.least_seconds;
  const auto work = static_cast<std::uint64_t>(share * full_work / (is_near_bound ? 4 : 1));
  constexpr std::array kTemperatures{0.4, 0.03};  // a hot chain explores, and a cool one refines the start
  std::array<Plan, 2> plans;
  for_each_in_parallel(plans.size(), [&](std::size_t i) {
    plans.at(i) = Annealer(graph, goal, start, 2 * round + i).run(work, kTemperatures.at(i));
  });
  return std::move(plans.at(plans[1].is_better(plans[0], goal.budget) ? 1 : 0));
}

}  // namespace graphopt::plan
