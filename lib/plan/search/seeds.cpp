#include "plan/search/seeds.hpp"

#include <algorithm>
#include <array>
#include <numeric>

#include "plan/search/crossing.hpp"
#include "plan/search/numerics.hpp"
#include "support/parallel.hpp"

namespace graphopt::plan {
namespace {

/// The highest peak of an order, and what crosses it.
class Summit {
 public:
  Summit(const Graph& graph, const Order& order, std::int64_t budget)
      : graph_(graph),
        order_(order),
        budget_(budget),
        crossing_(graph),
        made_at_(graph.buffers.size(), kNone),
        read_before_(made_at_),
        read_after_(graph.buffers.size(), 0) {
    const std::vector<std::int64_t> memory = memory_of(graph, order);
    top_ = static_cast<std::uint32_t>(std::ranges::max_element(memory) - memory.begin());
    find_lifetimes();
    find_replayable_runs();
  }

  /// `share` of the budget is what one stretch between checkpoints may hold; 0 makes no checkpoints.
  [[nodiscard]] Plan lower(double share) const {
    Crossing crossing = crossing_;
    if (share > 0) choose_checkpoints(share, crossing.is_free);
    const double unit = break_even_price(graph_, crossing);
    Trial best;
    const auto fits = [&](const std::vector<bool>& is_replayed, double price) {
      Trial trial = try_out(is_replayed, crossing.is_free, price);
      const bool is_within = trial.local_peak <= budget_;
      if (rank(trial) < rank(best)) best = std::move(trial);
      return is_within;
    };

    std::vector<bool> cheap(graph_.runs);
    std::vector<bool> dear;
    double dear_price = 0;
    for (double exponent = 0, step = 4; step >= 1.0 / 16; step /= 2) {
      const double price = unit * power_of_two(exponent);
      Cut cut = cheapest_cut(graph_, crossing, price);
      const bool is_known = cut.is_replayed == cheap || cut.is_replayed == dear;
      const bool is_within = is_known ? cut.is_replayed == dear : fits(cut.is_replayed, price);
      (is_within ? dear : cheap) = std::move(cut.is_replayed);
      if (is_within) dear_price = price;
      exponent += is_within ? -step : step;
    }
    // Layers that are alike change their minds at one price, so only as many as need to take the dearer cut.
    for (ActionId low = 0, high = graph_.runs; !dear.empty() && high - low > graph_.runs / 512 + 1;) {
      const ActionId middle = low + (high - low) / 2;
      std::vector<bool> blend = cheap;
      std::copy(dear.begin(), dear.begin() + middle, blend.begin());
      (blend == dear || (blend != cheap && fits(blend, dear_price)) ? high : low) = middle;
    }
    return std::move(best.plan);
  }

 private:
  struct Trial {
    Plan plan;
    std::int64_t local_peak = std::numeric_limits<std::int64_t>::max();  ///< Other summits aside.
  };

  [[nodiscard]] std::pair<std::int64_t, double> rank(const Trial& trial) const {
    return {std::max(trial.local_peak, budget_), trial.plan.seconds};
  }

  void find_lifetimes() {
    std::vector<bool> is_remade(graph_.buffers.size());
    begin_ = end_ = top_;
    for (std::uint32_t at = 0; at < order_.size(); ++at) {
      for (const BufferId buffer : graph_.reads[order_[at]]) {
        if (at <= top_) {
          read_before_[buffer] = at;
        } else if (!is_remade[buffer]) {
          crossing_.is_needed[buffer] = true;
          read_after_[buffer] = end_ = at;
          begin_ = std::min(begin_, made_at_[buffer]);
        }
      }
      for (const BufferId buffer : graph_.makes[order_[at]]) {
        if (at <= top_) made_at_[buffer] = read_before_[buffer] = at;
        is_remade[buffer] = at > top_;
      }
      if (at <= top_) crossing_.has_run[graph_.actions[order_[at]].run] = true;
    }
    for (BufferId buffer = 0; buffer < graph_.buffers.size(); ++buffer)
      crossing_.is_free[buffer] = read_before_[buffer] == top_ || graph_.buffers[buffer].is_output;
  }

  // A run can be replayed if its operands are not overwritten before the last step that might ask for that.
  void find_replayable_runs() {
    std::vector<std::uint32_t> position(graph_.runs);
    for (std::uint32_t at = 0; at < order_.size(); ++at) {
      if (order_[at] < graph_.runs) position[order_[at]] = at;
    }
    std::vector<std::uint32_t> horizon = read_after_;
    for (auto replay = static_cast<ActionId>(graph_.actions.size()); replay-- > graph_.runs;) {
      const Action& action = graph_.actions[replay];
      if (action.is_fetch() || !crossing_.has_run[action.run]) continue;
      std::uint32_t last = 0;
      for (const BufferId result : graph_.makes[replay]) last = std::max(last, horizon[result]);
      if (std::ranges::any_of(graph_.before[replay],
                              [&](ActionId writer) { return position[writer] < last; }))
        continue;
      crossing_.may_replay[action.run] = true;
      for (const BufferId operand : graph_.reads[replay]) horizon[operand] = std::max(horizon[operand], last);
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
      width[read_before_[id] + 1] -= graph_.buffers[id].bytes;
      if (crossing_.is_needed[id]) saved[made_at_[id] + 1] += graph_.buffers[id].bytes;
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
      if (cut != cuts.end() && *cut <= read_before_[id]) is_checkpoint[id] = true;
    }
  }

  [[nodiscard]] Trial try_out(const std::vector<bool>& is_replayed, const std::vector<bool>& is_kept,
                              double price) const {
    std::vector<bool> is_missing(graph_.buffers.size());
    for (BufferId id = 0; id < is_missing.size(); ++id) {
      const Buffer& buffer = graph_.buffers[id];
      is_missing[id] = buffer.replay != kNone && is_replayed[buffer.run] && !is_kept[id];
    }
    Order order(order_.begin(), order_.begin() + top_ + 1);
    order.reserve(2 * order_.size());
    std::size_t end = order.size();
    for (std::uint32_t at = top_ + 1; at < order_.size(); ++at) {
      append_with_replays(order_[at], is_missing, order);
      if (at <= end_) end = order.size();
    }
    const std::vector<std::int64_t> memory = memory_of(graph_, order);
    const double seconds = seconds_of_replays(graph_, order);
    return {{std::move(order), std::ranges::max(memory), seconds, price},
            std::ranges::max(std::span(memory).subspan(begin_, end - begin_))};
  }

  void append_with_replays(ActionId action, std::vector<bool>& is_missing, Order& order) const {
    const auto first = static_cast<std::ptrdiff_t>(order.size());
    order.push_back(action);
    for (auto next = static_cast<std::size_t>(first); next < order.size(); ++next) {
      for (const BufferId operand : graph_.reads[order[next]]) {
        if (!is_missing[operand]) continue;
        order.push_back(graph_.buffers[operand].replay);
        for (const BufferId result : graph_.makes[order.back()]) is_missing[result] = false;
      }
    }
    for (const BufferId result : graph_.makes[action]) is_missing[result] = false;
    std::rotate(order.begin() + first, order.begin() + first + 1, order.end());
    std::sort(order.begin() + first, order.end() - 1);
  }

  const Graph& graph_;
  const Order& order_;
  std::int64_t budget_;
  std::uint32_t top_ = 0;
  std::uint32_t begin_ = 0;  ///< This and the next span the lives of all that crosses the top.
  std::uint32_t end_ = 0;
  Crossing crossing_;
  std::vector<std::uint32_t> made_at_;  ///< By buffer, of its last copy up to the top, as are the next two.
  std::vector<std::uint32_t> read_before_;
  std::vector<std::uint32_t> read_after_;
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
      Plan lower = Summit(graph, plan.order, budget).lower(kShares.at(i));
      if (lower.order.size() <= plan.order.size() || lower.order.size() > 4 * order.size() + 1024) break;
      plan = std::move(lower);
      stalls += plan.peak < plans[i].peak ? 0 : 1;
      if (plan.is_better(plans[i], budget)) plans[i] = plan;
    }
  });
  return *std::ranges::min_element(plans,
                                   [&](const Plan& a, const Plan& b) { return a.is_better(b, budget); });
}

}  // namespace graphopt::plan
