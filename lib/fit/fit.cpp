#include "fit/fit.hpp"

#include "analysis/cost.hpp"
#include "analysis/stats.hpp"
#include "fit/messages.hpp"
#include "fit/streaming.hpp"
#include "frameworks/framework.hpp"
#include "remat/context.hpp"
#include "rewrite/in_place.hpp"
#include "support/text.hpp"

namespace graphopt {
namespace {

using BudgetKind = FitOptions::Budget::Kind;

std::int64_t share_of(std::int64_t bytes, double share) {
  if (share == 1) return bytes;
  return static_cast<std::int64_t>(
      std::min(static_cast<double>(bytes) * share, static_cast<double>(kMostBytes)));
}

void check_options(const Program& input, const FitOptions& options, const PassSettings& settings) {
  const FitOptions::Budget& budget = options.budget;
  if (options.effort <= 0 || options.effort > 1e6)
    fail("effort: the value must be above 0, and at most a million");
  if (budget.is_of_gpus() && settings.budget_share < 1)
    fail("device_memory needs the whole step, as it subtracts all that is resident; give budget");
  if (budget.kind == BudgetKind::FreeMemory &&
      (budget.sizes.size() < input.gpu_count() || budget.sizes.size() > GpuSet().size()))
    fail("free_memory: give one size for each GPU; the program has {}", count_of(input.gpu_count(), "GPU"));
  if (options.preferred.size() > 1 && options.preferred.size() != budget.sizes.size())
    fail("prefer: give one size, or one for each of free_memory");
  if (options.frees_late && budget.is_of_gpus()) fail("late_frees: this option goes with budget");
  if (options.is_outgrown && !options.margins) fail("outgrown: this option goes with margins");
}

/// In bytes, of a budget that is not the lowest peak.
Sizes resolve_budget(const FitOptions& options, const PassSettings& settings, std::int64_t peak) {
  const FitOptions::Budget& budget = options.budget;
  if (budget.is_of_gpus()) return budget.sizes;
  if (budget.kind == BudgetKind::Bytes) return {share_of(budget.sizes[0], settings.budget_share)};
  return {budget.kind == BudgetKind::Default && options.curve ? peak : share_of(peak, budget.share)};
}

/// The points that no other beats in both peak and time, from the highest peak down.
std::vector<CurvePoint> frontier(std::vector<CurvePoint> points) {
  std::ranges::sort(points, {}, [](CurvePoint point) { return std::pair(point.peak, point.seconds); });
  std::vector<CurvePoint> kept;
  for (const CurvePoint point : points) {
    if (kept.empty() || point.seconds < kept.back().seconds * (1 - 1e-12)) kept.push_back(point);
  }
  std::reverse(kept.begin(), kept.end());
  return kept;
}

/// `source` is the input with any seeds, and `program` is that with the pins applied.
void report_plan(const Program& source, const Program& program, const FitDriver::Result& plan,
                 const Planner& planner, double seconds, const PassSettings& settings, PassResult& result) {
  const TileSearch* tiles = planner.tiles();
  std::optional<double> bound;
  if (tiles != nullptr && !tiles->tilings().empty()) {
    result.claim = Claim::SameUpToRounding;
    for (const tiling::Tiling& tiling : tiles->tilings()) report_tiling(tiling, result.log);
  } else {
    if (tiles != nullptr)
      result.log.notes.emplace_back("nothing is tiled, as no tiling that was tried would save time");
    if (!program.streams()) bound = cost_of(program, settings.device).seconds - seconds + plan.least_seconds;
  }
  const double added = plan.best.seconds - seconds;  // in another order, a sum rounds differently
  summarize_plan(source, plan.best.program, seconds, added > 1e-12 * seconds ? added : 0, bound, result.log);
  if (&program != &source && !settings.explain.empty())
    result.log.notes.emplace_back(
        "the values that the options recompute and offload select count as freed below, since those options "
        "are applied first");
  if (result.baseline) result.log.warnings.emplace_back(kSeededDropoutWarning);
}

/// Leaves each input where it is.
PassResult fit_as_placed(const Program& input, const FitOptions& options, const PassSettings& settings) {
  const bool is_limit =
      options.budget.kind != BudgetKind::Default && options.budget.kind != BudgetKind::Lowest;
  if (is_limit && !input.unbounded.empty())
    cannot_run("the budget cannot be kept, as {}; give those results a fixed shape",
               describe_unbounded(input.unbounded));
  const Stats before = gather_stats(input, settings.device);
  PassResult result;
  PassLog& log = result.log;
  const bool is_export = before.in_phase[1] == 0 && framework_of(input).training;
  if (is_export) log.notes.push_back(lack_of_backward(input));
  if (options.remat.seeds_dropout) result.baseline = seed_random_ops(input);
  const Program& source = result.baseline ? *result.baseline : input;
  const Pinned pinned = apply_pins(source, options, settings, log);
  const Program& program = pinned.program ? *pinned.program : source;
  std::optional<Program> in_place = write_in_place(input);
  const Program& unplanned = in_place ? *in_place : input;

  // Even if it fits as it is, only a plan makes its transfers overlap.
  Fitter fitter(program, pinned.program || program.streams() ? nullptr : &unplanned, pinned, settings,
                options);
  const bool is_lowest = options.budget.kind == BudgetKind::Lowest;
  FitOutcome outcome =
      is_lowest ? fitter.lowest()
                : fitter.fit(list_aims(
                      input,
                      resolve_budget(options, settings, settings.peak_for_share.value_or(before.memory.peak)),
                      options));
  if (outcome.plan && !outcome.is_met) {
    if (!options.or_lowest && options.budget.kind != BudgetKind::Default) {
      if (std::ranges::none_of(outcome.gpus, [](const GpuRoom& gpu) { return gpu.bytes < gpu.resident; }))
        settings.before_missing_budget(outcome.plan->best.program, outcome.budget);
      throw refusal_of(outcome, options, is_export ? ". Note that " + lack_of_backward(input) : "");
    }
    log.warnings.push_back(
        fmt::format("no plan was found within the {}, so the result has the lowest peak found; try the "
                    "option tile or host_memory",
                    options.or_lowest ? "budget" : "default budget of 50%"));
    outcome.budget = outcome.plan->best.memory.peak;
    outcome.plan->least_seconds = 0;
  }

  log.counts["budget_bytes"] = outcome.budget;
  if (input.streams())
    log.figures["seconds_without_streaming"] = seconds_without_streaming(input, settings.device);
  if (is_limit && outcome.is_met) result.budget = {outcome.budget, options.budget.is_of_gpus()};
  if (!outcome.plan)
    log.notes.push_back(fmt::format("the program is within {} as it is", format_bytes(outcome.budget)));
  report_allowances(input, outcome, options, log);
  std::vector<CurvePoint> curve{{before.memory.peak, before.cost.seconds}};
  if (outcome.plan) {
    AppliedPlan& best = outcome.plan->best;
    if (is_lowest && options.margins) report_least_memory(best.program, log);
    report_plan(source, program, *outcome.plan, *outcome.planner,
                seconds_without_streaming(input, settings.device), settings, result);
    log.explanations = explain_fit(program, *outcome.planner, best.schedule, pinned, settings);
    curve.push_back({best.memory.peak, best.seconds});
    if (options.reports_residency && program.streams() && outcome.is_met)
      log.counts["residency_bytes"] =
          bytes_worth_keeping(*outcome.planner, program, outcome.budget, settings.device);
    result.program = std::move(best.program);
  } else {
    result.program = std::move(in_place);
  }
  warn_of_estimated_scratch(result.program ? *result.program : input, outcome.budget, log);
  if (options.curve) {
    std::ranges::copy(fitter.planner().curve(), std::back_inserter(curve));
    log.curve = frontier(std::move(curve));
  }
  if (!outcome.plan) result.baseline.reset();
  return result;
}

/// Nothing if the budget is not met.
std::optional<PassResult> try_to_fit(const Program& input, FitOptions options, PassSettings settings) {
  options.or_lowest = false;
  settings.before_missing_budget = [](const Program& /*lowest*/, std::int64_t /*budget*/) {};
  try {
    return fit_as_placed(input, options, settings);
  } catch (const Error& error) {
    if (error.cause() != Error::Cause::BudgetNotMet) throw;
    return std::nullopt;
  }
}

/// Streams all that the host can hold, and then only what the plan's memory is worth more than.
PassResult fit_with_streaming(const Program& input, const std::vector<ValueId>& streamable,
                              const FitOptions& options, const PassSettings& settings) {
  FitOptions own = options;
  const auto stream_up_to = [&](std::int64_t bytes) {
    std::vector<ValueId> inputs;
    own.host_bytes = options.host_bytes;
    for (const ValueId each : streamable) {
      if (input.bytes_of(each) > bytes) continue;
      inputs.push_back(each);
      bytes -= input.bytes_of(each);
      own.host_bytes = own.host_bytes.value_or(0) - input.bytes_of(each);
    }
    return stream_inputs(input, inputs);
  };
  own.reports_residency = true;
  const Program most = stream_up_to(options.host_bytes.value_or(0));
  PassResult best = fit_as_placed(most, own, settings);
  own.reports_residency = false;
  const std::int64_t spare = best.log.counts["residency_bytes"];
  best.log.counts.erase("residency_bytes");
  const std::int64_t streamed = measure_memory(most).streamed();
  for (const std::int64_t kept : {spare, spare / 2}) {
    if (kept == 0 || kept >= streamed) continue;
    const Program fewer = stream_up_to(streamed - kept);
    std::optional<PassResult> other = try_to_fit(fewer, own, settings);
    if (other && other->log.figures["added_seconds"] <= best.log.figures["added_seconds"])
      return std::move(*other);
  }
  return best;
}

}  // namespace

PassResult fit(const Program& input, const FitOptions& options, const PassSettings& settings) {
  require_sizes(input);
  check_options(input, options, settings);
  const bool may_stream = options.budget.kind == BudgetKind::DeviceMemory &&
                          options.host_bytes.value_or(0) > 0 && !input.streams();
  const std::vector<ValueId> streamable = may_stream ? find_streamable_inputs(input) : std::vector<ValueId>();
  if (streamable.empty()) return fit_as_placed(input, options, settings);
  if (measure_memory(input).resident() < options.budget.sizes[0]) {
    if (std::optional<PassResult> result = try_to_fit(input, options, settings)) return std::move(*result);
  }
  return fit_with_streaming(input, streamable, options, settings);
}

}  // namespace graphopt
