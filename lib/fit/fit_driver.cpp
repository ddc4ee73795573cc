#include "fit/fit_driver.hpp"

#include <cmath>

#include <fmt/format.h>

#include "analysis/allowance.hpp"
#include "analysis/cost.hpp"
#include "frameworks/framework.hpp"
#include "rewrite/build_problem.hpp"
#include "rewrite/in_place.hpp"
#include "support/assert.hpp"
#include "support/text.hpp"

namespace graphopt {
namespace {

plan::Problem build_pinned_problem(const Program& program, const Pinned& pinned, const Device& device) {
  plan::Problem problem = build_problem(program, device, plan::Ordering::Free);
  obey_pins(pinned, problem);
  return problem;
}

void keep_better(std::optional<AppliedPlan>& best, AppliedPlan other, std::int64_t budget) {
  const auto rank = [&](const AppliedPlan& applied) {
    return std::pair(std::max(applied.memory.peak, budget), applied.seconds);
  };
  if (!best || rank(other) < rank(*best)) best = std::move(other);
}

}  // namespace

FitDriver::FitDriver(const Program& program, const Pinned& pinned, const PassSettings& settings,
                     const FitOptions& options, std::int64_t host_bytes)
    : program_(program),
      settings_(settings),
      options_(options.remat.apply),
      rounds_(static_cast<std::int64_t>(std::ceil(options.effort))),
      work_(std::min(options.effort, 1.0)),
      has_margins_(options.margins),
      host_bytes_(host_bytes),
      overlaps_transfers_(framework_of(program).overlaps_transfers()),
      streams_(program.streams()),
      problem_(build_pinned_problem(program, pinned, settings.device)),
      graph_(plan::build_graph(problem_, host_bytes > 0)),
      first_(plan::hoist_frees(graph_)) {}

// Copies out can hide only behind the work before the peak, and fetches only behind that after it.
plan::TransferModel FitDriver::transfers(double hidden_share) const {
  plan::TransferModel model{1 / settings_.device.link_bytes_per_second, 0, host_bytes_};
  if (!overlaps_transfers_) return model;
  const std::vector<std::int64_t> memory = plan::memory_of(graph_, first_);
  const auto top = static_cast<std::size_t>(std::ranges::max_element(memory) - memory.begin());
  double before = 0;
  double after = 0;
  for (std::size_t at = 0; at < first_.size(); ++at)
    (at < top ? before : after) += graph_.actions[first_[at]].seconds;
  model.hidden_seconds = hidden_share * 2 * std::min(before, after);
  return model;
}

std::vector<FitDriver::Strategy> FitDriver::make_strategies(std::int64_t budget) const {
  const std::int64_t room = budget - graph_.reserved;
  const std::vector<plan::Plan> starts = plan::initial_plans(graph_, first_, {room, transfers(0.9)});
  const plan::Plan& start = starts[0];
  const auto is_fetch = [&](plan::ActionId id) { return graph_.actions[id].is_fetch(); };
  if (std::ranges::any_of(start.order, is_fetch)) return {{{room, transfers(0.9)}, 0, start}};
  std::vector<Strategy> strategies{{{room}, 0, start}};
  if (streams_) {
    plan::TransferModel link = transfers(0.9);
    link.host_bytes = 0;
    strategies[0].goal.transfers = link;
    strategies.push_back({{room - room / 8, link}, room / 8, start});
  }
  if (host_bytes_ == 0) return strategies;
  if (starts.size() > 1) strategies.push_back({{room, transfers(0.9)}, 0, starts[1]});
  if (!overlaps_transfers_) {
    strategies.push_back({{room, transfers(0)}, 0, start});
    return strategies;
  }
  // Each pairs the share of the time behind which transfers are assumed to hide with the memory left for
  // that.
  for (const auto& [share, headroom] : {std::pair(0.9, std::int64_t{0}), {0.6, room / 64}, {0.9, room / 16}})
    strategies.push_back({{room - headroom, transfers(share)}, headroom, start});
  strategies[strategies.size() - 3].goal.transfers.only_long_waits =
      true;  // it has no headroom in which to fetch early
  return strategies;
}

AppliedPlan FitDriver::apply_plan(const plan::Plan& plan, std::int64_t budget, std::int64_t headroom) const {
  const plan::Order order =
      plan::tidy(graph_, plan.order, streams_ ? first_ : graph_.program_order(), std::max(budget, plan.peak));
  const bool overlaps = (host_bytes_ > 0 || streams_) && overlaps_transfers_;
  AppliedPlan applied{.schedule = overlaps
                                      ? plan::overlap_transfers(problem_, graph_, order, budget + headroom,
                                                                1 / settings_.device.link_bytes_per_second)
                                      : plan::expand(problem_, graph_, order)};
  applied.program = apply_schedule(program_, problem_, applied.schedule, options_);
  if (auto in_place = write_in_place(applied.program)) applied.program = std::move(*in_place);
  applied.memory = measure_memory(applied.program);
  applied.seconds = cost_of(applied.program, settings_.device).seconds;
  return applied;
}

// The search leaves out a few small things, such as fences. If they break the budget, it makes room for them.
AppliedPlan FitDriver::improve(Strategy& strategy, std::int64_t budget, std::uint64_t round) const {
  constexpr int kMostCorrections = 4;
  for (int corrections = 0;; ++corrections) {
    strategy.plan =
        plan::anneal(graph_, strategy.goal, strategy.plan, round, work_ * (corrections == 0 ? 1 : 0.25));
    AppliedPlan applied = apply_plan(strategy.plan, strategy.goal.budget, strategy.headroom);
    const std::int64_t excess = applied.memory.peak - budget;
    if (excess <= 0 || strategy.plan.peak > strategy.goal.budget || corrections == kMostCorrections)
      return applied;
    strategy.goal.budget -= excess << corrections;
  }
}

FitDriver::Result FitDriver::search(std::int64_t budget, bool is_for_lowest) {
  std::vector<Strategy> strategies = make_strategies(budget);
  const double least = plan::least_seconds(graph_, budget, {&first_, &strategies[0].plan.order});
  strategies[0].goal.least_seconds = least * (1 + 1e-6);
  const bool starts_within_budget = strategies[0].plan.peak <= strategies[0].goal.budget;
  std::optional<AppliedPlan> best;
  for (Strategy& strategy : strategies) keep_better(best, improve(strategy, budget, 0), budget);

  // Near the lowest peak, annealing spends its work on getting within the budget at all, and may end slower
  // than a plan for a tighter one. So it also starts from the fastest plan of the descent that fits.
  const bool is_hard =
      !starts_within_budget && strategies[0].plan.seconds > plan::seconds_of_runs(graph_) / 10;
  if (is_for_lowest || best->memory.peak > budget || is_hard) {
    if (!is_for_lowest && lowest().best.memory.peak <= budget) keep_better(best, lowest().best, budget);
    const std::int64_t room = std::max(descent().back().peak, budget - graph_.reserved);
    const plan::Plan& start = *std::ranges::min_element(
        descent(), [&](const auto& a, const auto& b) { return a.is_better(b, room); });
    keep_better(best, apply_plan(start, start.peak, 0), budget);
    GRAPHOPT_ASSERT(!is_for_lowest || best->memory.peak <= budget);
    if (best->memory.peak > budget) return lowest();
    strategies.push_back({{room, transfers(0.9)}, 0, start});
    keep_better(best, improve(strategies.back(), budget, 0), budget);
  }

  for (std::int64_t round = 1; rounds_ > 1; ++round) {
    settings_.progress(fmt::format("fit: round {} of {}: peak {}, modelled time {}", round, rounds_,
                                   format_bytes(best->memory.peak), format_seconds(best->seconds)));
    const Strategy& plain = strategies[0];
    const bool is_optimal =
        plain.plan.peak <= plain.goal.budget && plain.plan.seconds <= plain.goal.least_seconds;
    if (round == rounds_ || (is_optimal && strategies.size() == 1)) break;
    for (Strategy& strategy : strategies)
      keep_better(best, improve(strategy, budget, static_cast<std::uint64_t>(round)), budget);
  }
  return {std::move(*best), least};
}

CurvePoint FitDriver::estimate(std::int64_t budget) const {
  constexpr double kShareOfWork = 0.08;
  const double runs = plan::seconds_of_runs(graph_);
  if (least_peak() / 2 > budget) return {plan::peak_of(graph_, first_), runs};
  const plan::Goal goal{std::max(least_peak(), budget - graph_.reserved), transfers(0.9)};
  plan::Plan plan = plan::initial_plans(graph_, first_, goal).back();
  if (plan.seconds > 0 || plan.peak > goal.budget)
    plan = plan::anneal(graph_, goal, plan, 0, work_ * kShareOfWork);
  return {plan.peak + graph_.reserved, runs + plan.seconds};
}

const std::vector<plan::Plan>& FitDriver::descent() {
  if (descent_.empty()) {
    descent_ = plan::descend(graph_, first_, transfers(0.9), work_, [&](std::int64_t peak) {
      settings_.progress(
          fmt::format("fit: finding how low the peak can go; now below {}", format_bytes(peak)));
    });
  }
  return descent_;
}

// Of two plans with one peak, one may leave a third as much again stranded in the caching allocator.
void FitDriver::avoid_fragmentation(AppliedPlan& best) {
  const auto stranded = [](const AppliedPlan& plan) {
    return estimate_allowance(plan.program, plan.memory).allocator;
  };
  const std::int64_t peak = best.memory.peak;
  const std::int64_t usual = std::max<std::int64_t>(peak / 8, 32 << 20);
  for (std::uint64_t round = 1; round <= 4 && stranded(best) > usual; ++round) {
    Strategy strategy{
        {std::max(descent().back().peak, peak - graph_.reserved), transfers(0.9)}, 0, descent().back()};
    AppliedPlan other = improve(strategy, peak, round);
    if (other.memory.peak <= peak && stranded(other) < stranded(best)) best = std::move(other);
  }
}

const FitDriver::Result& FitDriver::lowest() {
  if (lowest_) return *lowest_;
  lowest_ = search(apply_plan(descent().back(), descent().back().peak, 0).memory.peak, true);
  if (has_margins_) avoid_fragmentation(lowest_->best);
  // The graph is only a model of the program, and must not make it worse than it is.
  const Program as_it_is = write_in_place(program_).value_or(program_);
  const Memory memory = measure_memory(as_it_is);
  if (memory.peak <= lowest_->best.memory.peak && !streams_) {
    lowest_ = Result{{as_it_is, {}, memory, cost_of(as_it_is, settings_.device).seconds}};
    for (OpId id = 0; id < program_.op_count(); ++id)
      lowest_->best.schedule.push_back({plan::Step::Kind::Run, id});
  }
  return *lowest_;
}

std::vector<CurvePoint> FitDriver::curve(const Device& device) {
  std::vector<CurvePoint> points;
  for (const plan::Plan& plan : descent()) {
    const AppliedPlan applied = apply_plan(plan, plan.peak, 0);
    points.push_back({applied.memory.peak, cost_of(applied.program, device).seconds});
  }
  return points;
}

}  // namespace graphopt
