#include "passes/fitting.hpp"

#include <tuple>

#include <fmt/format.h>

#include "frameworks/framework.hpp"
#include "plan/search/bounds.hpp"
#include "plan/search/overlap.hpp"
#include "rewrite/pose.hpp"
#include "support/text.hpp"

namespace graphopt {
namespace {

plan::Problem pose(const Program& program, const Pinned& pinned, const Device& device) {
  plan::Problem problem = pose_for_search(program, infer_phases(program), device);
  obey_pins(pinned, problem);
  return problem;
}

void keep_better(std::optional<Fitted>& best, Fitted other, std::int64_t budget) {
  const auto rank = [&](const Fitted& fitted) {
    return std::pair(std::max(fitted.memory.peak, budget), fitted.seconds);
  };
  if (!best || rank(other) < rank(*best)) best = std::move(other);
}

}  // namespace

Fitter::Fitter(const Program& program, const Pinned& pinned, const PipelineSettings& settings,
               const ApplyOptions& options, std::int64_t host_bytes)
    : program_(program),
      settings_(settings),
      options_(options),
      host_bytes_(host_bytes),
      problem_(pose(program, pinned, settings.device)),
      graph_(plan::lower(problem_, host_bytes > 0)),
      search_(graph_) {}

// Copies out can hide only behind the work before the peak, and fetches only behind that after it.
plan::Link Fitter::link(double share) const {
  plan::Link link{1 / settings_.device.link_bytes_per_second, 0, host_bytes_};
  if (!framework_of(program_).overlaps_transfers()) return link;
  const plan::Order& order = search_.unchanged();
  const std::vector<std::int64_t> memory = plan::memory_of(graph_, order);
  const auto top = static_cast<std::size_t>(std::ranges::max_element(memory) - memory.begin());
  double before = 0;
  double after = 0;
  for (std::size_t at = 0; at < order.size(); ++at)
    (at < top ? before : after) += graph_.actions[order[at]].seconds;
  link.hidden_seconds = share * 2 * std::min(before, after);
  return link;
}

std::vector<Fitter::Attempt> Fitter::make_attempts(std::int64_t budget) const {
  const std::int64_t room = budget - graph_.reserved;
  const plan::Plan start = search_.start(room);
  std::vector<Attempt> attempts{{{room}, 0, start}};
  if (host_bytes_ == 0) return attempts;
  if (!framework_of(program_).overlaps_transfers()) {
    attempts.push_back({{room, link(0)}, 0, start});
    return attempts;
  }
  for (const auto& [share, spare] : {std::pair(0.9, std::int64_t{0}), {0.6, room / 64}, {0.9, room / 16}})
    attempts.push_back({{room - spare, link(share)}, spare, start});
  attempts[1].goal.link.only_long_waits = true;  // it has no spare memory in which to fetch early
  return attempts;
}

Fitted Fitter::realise(const plan::Plan& plan, std::int64_t budget, std::int64_t spare) const {
  const plan::Order order = plan::tidy(graph_, plan.order, std::max(budget, plan.peak));
  const bool overlaps = host_bytes_ > 0 && framework_of(program_).overlaps_transfers();
  Fitted fitted{.schedule = overlaps ? plan::overlap_transfers(problem_, graph_, order, budget + spare,
                                                               1 / settings_.device.link_bytes_per_second)
                                     : plan::expand(problem_, graph_, order)};
  fitted.program = apply_schedule(program_, problem_, fitted.schedule, options_);
  fitted.memory = measure_memory(fitted.program, infer_phases(fitted.program));
  fitted.seconds = cost_of(fitted.program, settings_.device).seconds;
  return fitted;
}

// The search leaves out a few small things, such as fences. If they break the budget, it makes room for them.
Fitted Fitter::improve(Attempt& attempt, std::int64_t budget, std::uint64_t round) const {
  constexpr int kMostCorrections = 4;
  for (int corrections = 0;; ++corrections) {
    attempt.plan = search_.improve(attempt.goal, attempt.plan, round, corrections == 0 ? 1 : 0.25);
    Fitted fitted = realise(attempt.plan, attempt.goal.budget, attempt.spare);
    const std::int64_t excess = fitted.memory.peak - budget;
    if (excess <= 0 || attempt.plan.peak > attempt.goal.budget || corrections == kMostCorrections)
      return fitted;
    attempt.goal.budget -= excess << corrections;
  }
}

Fitter::Result Fitter::fit(std::int64_t budget, std::int64_t effort) {
  std::vector<Attempt> attempts = make_attempts(budget);
  const double least = plan::least_seconds(graph_, budget, {&search_.unchanged(), &attempts[0].plan.order});
  attempts[0].goal.least_seconds = least * (1 + 1e-6);

  std::optional<Fitted> best;
  const auto start_from_descent = [&] {
    const plan::Plan& lowest = descent().back();
    keep_better(best, realise(lowest, lowest.peak, 0), budget);
    if (best->memory.peak <= budget)
      attempts.push_back({{std::max(lowest.peak, budget - graph_.reserved), link(0.9)}, 0, lowest});
  };
  if (!descent_.empty() && budget < descent_.back().peak + descent_.back().peak / 64) start_from_descent();
  for (std::int64_t round = 0; round < effort; ++round) {
    for (std::size_t i = 0; i < attempts.size(); ++i) {
      keep_better(best, improve(attempts[i], budget, static_cast<std::uint64_t>(round)), budget);
      if (round == 0 && i + 1 == attempts.size() && best->memory.peak > budget) start_from_descent();
    }
    if (effort > 1) {
      settings_.progress(fmt::format("fit: round {} of {}: peak {}, modelled time {}", round + 1, effort,
                                     format_bytes(best->memory.peak), format_seconds(best->seconds)));
    }
    const plan::Plan& plain = attempts[0].plan;
    const bool is_optimal =
        plain.peak <= attempts[0].goal.budget && plain.seconds <= attempts[0].goal.least_seconds;
    if (is_optimal && attempts.size() == 1 && best->memory.peak <= budget) break;
  }
  return {std::move(*best), least};
}

const std::vector<plan::Plan>& Fitter::descent() {
  if (descent_.empty()) {
    descent_ = search_.descend(link(0.9), [&](std::int64_t peak) {
      settings_.progress(fmt::format("fit: looking for a peak below {}", format_bytes(peak)));
    });
  }
  return descent_;
}

std::int64_t Fitter::lowest_peak() { return realise(descent().back(), descent().back().peak, 0).memory.peak; }

std::vector<CurvePoint> Fitter::curve() {
  std::vector<CurvePoint> points;
  for (const plan::Plan& plan : descent()) {
    const Fitted fitted = realise(plan, plan.peak, 0);
    points.push_back({fitted.memory.peak, fitted.seconds});
  }
  return points;
}

}  // namespace graphopt
