#include <algorithm>
#include <array>
#include <numeric>

#include "plan/cuts.hpp"
#include "plan/legalize.hpp"
#include "plan/search/numerics.hpp"
#include "plan/search/search.hpp"
#include "support/parallel.hpp"

namespace graphopt::plan {
namespace {

std::uint32_t position_of_peak(const Graph& graph, const Order& order) {
  const std::vector<std::int64_t> memory = memory_of(graph, order);
  return static_cast<std::uint32_t>(std::ranges::max_element(memory) - memory.begin());
}

/// Lowers the highest peak of an order by a priced cut across it.
class PeakReducer {
 public:
  PeakReducer(const Graph& graph, const Order& order, std::int64_t budget)
      : graph_(graph),
        order_(order),
        budget_(budget),
        top_(position_of_peak(graph, order)),
        begin_(top_),
        end_(top_),
        problem_(graph, order, top_),
        made_at_(graph.buffers.size(), kNone),
        last_use_(made_at_) {
    find_live_ranges();
  }

  /// `share` of the budget is what one stretch between checkpoints may hold; 0 makes no checkpoints.
  [[nodiscard]] Plan reduce(double share) && {
    if (share > 0) choose_checkpoints(share, problem_.is_free);
    const double unit = break_even_price(graph_, problem_);

    // Bisects for the lowest price at which the cut fits.
    std::vector<bool> too_few(graph_.runs);
    std::vector<bool> enough;
    double enough_price = 0;
    for (double exponent = 0, step = 4; step >= 1.0 / 16; step /= 2) {
      const double price = unit * power_of_two(exponent);
      Cut cut = cheapest_cut(graph_, problem_, price);
      const bool is_known = cut.is_replayed == too_few || cut.is_replayed == enough;
      const bool is_within = is_known ? cut.is_replayed == enough : fits(cut.is_replayed, price);
      (is_within ? enough : too_few) = std::move(cut.is_replayed);
      if (is_within) enough_price = price;
      exponent += is_within ? -step : step;
    }
    // Identical layers switch to recomputation at the same price. Bisects for the shortest prefix that must.
    for (ActionId low = 0, high = graph_.runs; !enough.empty() && high - low > graph_.runs / 512 + 1;) {
      const ActionId middle = low + (high - low) / 2;
      std::vector<bool> spliced = too_few;
      std::copy(enough.begin(), enough.begin() + middle, spliced.begin());
      (spliced == enough || (spliced != too_few && fits(spliced, enough_price)) ? high : low) = middle;
    }
    return std::move(best_);
  }

 private:
  void find_live_ranges() {
    for (std::uint32_t at = 0; at <= top_; ++at) {
      for (const BufferId buffer : graph_.reads[order_[at]]) last_use_[buffer] = at;
      for (const BufferId buffer : graph_.makes[order_[at]]) made_at_[buffer] = last_use_[buffer] = at;
    }
    std::vector<bool> is_remade(graph_.buffers.size());
    for (std::uint32_t at = top_ + 1; at < order_.size(); ++at) {
      for (const BufferId buffer : graph_.reads[order_[at]]) {
        if (is_remade[buffer]) continue;
        begin_ = std::min(begin_, made_at_[buffer]);
        end_ = at;
      }
      for (const BufferId buffer : graph_.makes[order_[at]]) is_remade[buffer] = true;
    }
    for (BufferId buffer = 0; buffer < graph_.buffers.size(); ++buffer) {
      if (last_use_[buffer] == top_) problem_.is_free[buffer] = true;
    }
  }

  // A cut counts what is kept, but not what its replays hold at once: at a high price it would keep the input
  // alone and replay everything in one go. Checkpoints at narrow places prevent that.
  void choose_checkpoints(double share, std::vector<bool>& is_checkpoint) const {
    std::vector<std::int64_t> width(top_ + 2);
    std::vector<std::int64_t> saved(top_ + 2);
    for (BufferId id = 0; id < graph_.buffers.size(); ++id) {
      if (made_at_[id] == kNone) continue;
      width[made_at_[id] + 1] += graph_.buffers[id].bytes;
      width[last_use_[id] + 1] -= graph_.buffers[id].bytes;
      if (problem_.is_needed[id]) saved[made_at_[id] + 1] += graph_.buffers[id].bytes;
    }
    std::partial_sum(width.begin(), width.end(), width.begin());
    std::partial_sum(saved.begin(), saved.end(), saved.begin());

    std::vector<std::uint32_t> cuts;
    std::int64_t room = budget_;
    for (std::uint32_t last = 0; last < top_;) {
      const auto most = static_cast<std::int64_t>(share * static_cast<double>(std::max(room, budget_ / 8)));
      const auto reach = [&](std::int64_t bytes) {
        return std::max(last + 1,
                        static_cast<std::uint32_t>(std::ranges::upper_bound(saved, saved[last] + bytes) -
                                                   saved.begin() - 1));
      };
      const std::uint32_t furthest = reach(most);
      if (furthest >= top_) break;
      last = std::min(furthest, reach(most / 3));
      for (std::uint32_t at = last; at <= furthest; ++at) last = width[at] <= width[last] ? at : last;
      cuts.push_back(last);
      room -= width[last];
    }
    for (BufferId id = 0; id < graph_.buffers.size(); ++id) {
      const auto cut = std::ranges::upper_bound(cuts, made_at_[id]);
      if (cut != cuts.end() && *cut <= last_use_[id]) is_checkpoint[id] = true;
    }
  }

  /// Whether these replays bring this peak within the budget, whatever other peaks do. Keeps the best plan.
  bool fits(const std::vector<bool>& is_replayed, double price) {
    std::vector<ActionId> remakes(graph_.buffers.size(), kNone);
    for (BufferId id = 0; id < remakes.size(); ++id) {
      if (is_replayed[graph_.buffers[id].run] && !problem_.is_free[id])
        remakes[id] = graph_.buffers[id].replay;
    }
    Order order = insert_remakes(graph_, order_, top_, std::move(remakes));
    const std::vector<std::int64_t> memory = memory_of(graph_, order);
    const std::size_t last = end_ + order.size() - order_.size();
    const std::int64_t local_peak = std::ranges::max(std::span(memory).subspan(begin_, last + 1 - begin_));
    const std::pair rank(std::max(local_peak, budget_), seconds_of_replays(graph_, order));
    if (rank < best_rank_) {
      best_ = {std::move(order), std::ranges::max(memory), rank.second, price};
      best_rank_ = rank;
    }
    return local_peak <= budget_;
  }

  const Graph& graph_;
  const Order& order_;
  std::int64_t budget_;
  std::uint32_t top_;
  std::uint32_t begin_;  ///< This and the next span the live ranges of all that crosses the top.
  std::uint32_t end_;
  CutProblem problem_;
  std::vector<std::uint32_t> made_at_;  ///< By buffer, of its last copy up to the top, as is the next.
  std::vector<std::uint32_t> last_use_;
  Plan best_;
  std::pair<std::int64_t, double> best_rank_{std::numeric_limits<std::int64_t>::max(), 0};
};

}  // namespace

Plan cut_peaks(const Graph& graph, const Order& order, std::int64_t budget) {
  constexpr std::array kShares{0.0, 0.8, 0.5, 0.3, 0.15, 0.07};
  const std::size_t most_rounds = std::clamp<std::size_t>(40'000 / (graph.runs + 1), 2, 32);
  const Plan uncut{order, peak_of(graph, order)};
  std::vector<Plan> plans(kShares.size(), uncut);
  for_each_in_parallel(plans.size(), [&](std::size_t i) {
    Plan plan = uncut;
    for (std::size_t round = 0, stalls = 0;
         round < most_rounds && stalls < most_rounds / 2 && plan.peak > budget; ++round) {
      Plan lower = PeakReducer(graph, plan.order, budget).reduce(kShares.at(i));
      if (lower.order.size() <= plan.order.size() || lower.order.size() > 4 * order.size() + 1024) break;
      plan = std::move(lower);
      stalls += plan.peak < plans[i].peak ? 0 : 1;
      if (plan.is_better(plans[i], budget)) plans[i] = plan;
    }
  });
  return *std::ranges::min_element(plans,
                                   [&](const Plan& a, const Plan& b) { return a.is_better(b, budget); });
}

std::vector<Plan> initial_plans(const Graph& graph, const Order& order, const Goal& goal) {
  constexpr ActionId kMostRunsForCuts = 20'000;  // in a larger graph they lower only a few of the peaks
  const bool may_offload = goal.transfers.host_bytes > 0;
  std::vector<Plan> plans;
  if (!may_offload || graph.runs <= kMostRunsForCuts) plans.push_back(cut_peaks(graph, order, goal.budget));
  if (plans.empty() || (may_offload && plans[0].peak > goal.budget)) {
    Plan evicted = evict_in_one_pass(graph, order, goal);
    if (plans.empty() || evicted.peak < plans[0].peak) plans.push_back(std::move(evicted));
  }
  return plans;
}

}  // namespace graphopt::plan
