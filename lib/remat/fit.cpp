// Meets a memory budget at the least added time that it can find.

#include <cmath>

#include "analysis/stats.hpp"
#include "frameworks/framework.hpp"
#include "ir/profile.hpp"
#include "remat/card.hpp"
#include "remat/context.hpp"
#include "remat/tile_search.hpp"
#include "rewrite/apply.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace graphopt {
namespace {

using BudgetKind = FitOptions::Budget::Kind;

std::int64_t share_of(std::int64_t bytes, double share) {
  if (share == 1) return bytes;
  return static_cast<std::int64_t>(
      std::min(static_cast<double>(bytes) * share, static_cast<double>(kMostBytes)));
}

/// In bytes. Nothing for the lowest peak, which only the search can tell.
std::optional<std::int64_t> resolve_budget(const FitOptions& options, const PassSettings& settings,
                                           std::int64_t peak) {
  const FitOptions::Budget& budget = options.budget;
  if (budget.kind == BudgetKind::Lowest) return std::nullopt;
  if (budget.kind == BudgetKind::Bytes) return share_of(budget.bytes, settings.budget_share);
  return budget.kind == BudgetKind::Default && options.curve ? peak : share_of(peak, budget.share);
}

/// What the search may offload, beside what `program` does already.
std::int64_t spare_host_bytes(const Program& program, const FitOptions& options) {
  if (!options.host_bytes || options.remat.apply.host_to_host) return 0;
  const std::int64_t bytes = *options.host_bytes - measure_memory(program).host_peak;
  if (bytes < 0) fail("what is offloaded already, or by the option offload, takes more than host_memory");
  return bytes;
}

[[noreturn]] void fail_to_fit(std::int64_t budget, const AppliedPlan& smallest, const std::string& advice) {
  const Memory& memory = smallest.memory;
  const Op& op = smallest.program.ops[memory.peak_op];
  std::int64_t results = 0;
  for (Slot slot = 0; slot < op.results.size(); ++slot)
    results += op.facts.viewed_by(slot) == kNone ? smallest.program.device_bytes_of(op.results[slot]) : 0;
  results += memory.scratch;
  throw Error(fmt::format("no plan was found within {} ({} bytes). The lowest peak found is {} ({} bytes), "
                          "at {}{}, which allocates {}; {} of that peak are gradients{}",
                          format_bytes(budget), budget, format_bytes(memory.peak), memory.peak,
                          op.metadata.recomputed ? "a clone, " : "", smallest.program.place(memory.peak_op),
                          format_bytes(results), format_bytes(memory.gradients), advice),
              Error::Cause::BudgetNotMet);
}

/// Whether the option `tile` would meet a budget that plain `fit` does not.
std::string advise_on_tiling(TileSearch search, std::int64_t budget, std::int64_t lowest) {
  const std::int64_t peak = search.estimate_peak(budget).value_or(lowest);
  if (peak <= budget) return ". With the option tile it fits, and sums then round differently";
  if (peak >= lowest) return ". The option tile finds nothing lower in a short search";
  return fmt::format(". The option tile lowers it to {} in a short search, which is not enough",
                     format_bytes(peak));
}

/// Why the largest value of the input that is alive at the peak is not in tiles.
std::string what_stops_tiling(const TileSearch& search, const AppliedPlan& smallest) {
  std::vector<LiveRange> ranges = find_live_ranges(smallest.program, infer_phases(smallest.program));
  std::ranges::stable_sort(ranges, std::greater(), &LiveRange::bytes);
  for (const LiveRange& range : ranges) {
    if (range.defined_at > smallest.memory.peak_op || range.last < smallest.memory.peak_op) continue;
    if (8 * range.bytes < smallest.memory.peak) break;
    if (range.value == kNone) continue;
    if (const std::string reason = tiling::why_whole(search.tileable(), range.value); !reason.empty())
      return fmt::format(". {} is not tiled: {}",
                         describe_value(smallest.program, range.value, range.defined_at), reason);
  }
  return "";
}

/// `program` is as it was before tiling.
std::vector<Remark> explain_fit(const Program& program, const FitDriver& driver, const TileSearch* search,
                                const plan::Schedule& schedule, const Pinned& pinned,
                                const PassSettings& settings) {
  const std::vector<ValueId> values = values_to_explain(program, settings);
  const auto pin_of = [&](ValueId value, plan::Decision /*decision*/) {
    return std::ranges::count(pinned.kept, value) > 0 ? "the option keep pins it" : "";
  };
  std::vector<Remark> remarks =
      explain_plan(driver.program(), driver.problem(), schedule, settings.device, values, pin_of);
  if (search == nullptr || values.empty()) return remarks;
  const std::vector<OpId> before = program.producers();
  const std::vector<OpId> after = driver.program().producers();
  for (std::size_t i = 0; i < values.size(); ++i) {
    const ValueId value = values[i];
    if (before[value] != kNone && after[value] == kNone) {
      remarks[i] = {describe_value(program, value, before[value]), "tiled",
                    "it is made tile by tile, or no longer needed"};
      for (const tiling::Tiling& tiling : search->tilings())
        remarks[i].detail = describe_tiles(tiling, value).value_or(remarks[i].detail);
    } else if (before[value] != kNone && remarks[i].action != "view" && remarks[i].action != "resident") {
      const std::string reason = tiling::why_whole(search->tileable(), value);
      remarks[i].detail += "; it exists whole: " + (reason.empty() ? "tiles would cost more time" : reason);
    }
  }
  locate_remarks(program, values, remarks);
  return remarks;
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

/// `least` is nothing for a tiled plan, which has no bound.
void summarize(const Program& before, const Program& after, double seconds, double added,
               std::optional<double> bound, PassLog& log) {
  const auto more = [&](bool (*counts)(const Op&)) {
    return static_cast<std::size_t>(std::ranges::count_if(after.ops, counts) -
                                    std::ranges::count_if(before.ops, counts));
  };
  const std::size_t clones = more([](const Op& op) { return op.metadata.recomputed; });
  const std::size_t copies = more([](const Op& op) { return op.facts.kind == OpKind::ToHost; });
  log.counts["recomputed_ops"] = static_cast<std::int64_t>(clones);
  log.counts["offloaded_values"] = static_cast<std::int64_t>(copies);
  log.figures["added_seconds"] = added;
  // A plan that offloads, or works in place, can beat the bound, which then says nothing about it.
  const double least = bound.value_or(0);
  const bool is_bounded = least <= added * (1 + 1e-9);
  log.figures["least_added_seconds"] = is_bounded ? std::min(least, added) : 0;
  const auto percent = [&](double part) { return seconds > 0 ? 100 * part / seconds : 0; };
  log.notes.push_back(fmt::format("within {}: {} recomputed, {} offloaded",
                                  format_bytes(log.counts["budget_bytes"]), count_of(clones, "op"),
                                  count_of(copies, "value")));
  if (!bound) return log.notes.push_back(fmt::format("adds {:.2f}% time", percent(added)));
  log.notes.push_back(
      !is_bounded
          ? fmt::format(
                "adds {:.2f}% time, which is less than reordering and repeating these ops alone can reach",
                percent(added))
          : fmt::format(
                "adds {:.2f}% time; the lower bound is {:.2f}%, for plans that obey the pins and only "
                "reorder and repeat these ops, with no other offloading and nothing in place",
                percent(added), percent(least)));
}

/// An estimate that is small beside the budget does no harm if it is wrong.
void warn_of_estimated_scratch(const Program& program, std::int64_t budget, PassLog& log) {
  if (program.profile && program.profile->extrapolates) return;  // it is from the framework
  OpId largest = kNone;
  std::int64_t bytes = budget / 10;
  for (OpId id = 0; id < program.op_count(); ++id) {
    const Op& op = program.ops[id];
    if (op.facts.scratch_bytes <= bytes) continue;
    if (const Measurement* measured = measurement_of(program, op);
        measured == nullptr || !measured->scratch_bytes)
      std::tie(largest, bytes) = std::pair(id, op.facts.scratch_bytes);
  }
  if (largest == kNone) return;
  log.warnings.push_back(
      fmt::format("the peak is uncertain: kernels' scratch is estimated, at up to {} for {}; --profile takes "
                  "measurements from a trainer's write_profile",
                  format_bytes(bytes), program.place(largest)));
}

}  // namespace

PassResult fit(const Program& input, const FitOptions& options, const PassSettings& settings) {
  require_sizes(input);
  if (options.effort == 0) fail("effort: it must be at least 1");
  const Stats before = gather_stats(input, settings.device);
  std::optional<Card> card;
  if (options.budget.kind == BudgetKind::DeviceMemory) {
    if (settings.budget_share < 1)
      fail("device_memory needs the whole step, as it subtracts all that is resident; give budget");
    card.emplace(input, before.memory, options.budget);
  }
  std::optional<std::int64_t> budget =
      card ? card->budget() : resolve_budget(options, settings, before.memory.peak);

  PassResult result;
  const bool is_export = before.in_phase[1] == 0 && framework_of(input).training;
  if (is_export) result.log.notes.push_back(lack_of_backward(input));
  if (options.remat.seeds_dropout) result.baseline = seed_random_ops(input);
  const Pinned pinned = apply_pins(result.baseline ? *result.baseline : input, options, settings, result.log);
  const bool fits_already = budget && before.memory.peak <= *budget && !pinned.program;
  if (fits_already) result.baseline.reset();
  const Program& source = result.baseline ? *result.baseline : input;
  const Program& program = pinned.program ? *pinned.program : source;
  const std::int64_t host_bytes = spare_host_bytes(program, options);
  if (fits_already) {
    result.log.counts["budget_bytes"] = *budget;
    result.log.notes.push_back(fmt::format("the program is within {} as it is", format_bytes(*budget)));
    if (card) card->report(result.log);
    warn_of_estimated_scratch(input, *budget, result.log);
    if (!options.curve) return result;
  }

  FitDriver driver(program, pinned, settings, options, host_bytes);
  std::optional<TileSearch> search;
  if (options.tile) search.emplace(program, pinned, settings, options, host_bytes, driver);
  const auto plan_for = [&](std::int64_t bytes) { return search ? search->fit(bytes) : driver.fit(bytes); };
  const auto lowest = [&] { return search ? search->lowest() : driver.lowest(); };
  std::vector<CurvePoint> curve{{before.memory.peak, before.cost.seconds}};
  if (!fits_already) {
    FitDriver::Result found = card ? card->fit(plan_for, settings) : (budget ? plan_for(*budget) : lowest());
    if (!budget) budget = found.best.memory.peak;
    if (card) {
      budget = card->budget();
      card->report(result.log);
    }
    if (found.best.memory.peak > *budget) {
      if (options.budget.kind != BudgetKind::Default) {
        settings.before_missing_budget(found.best.program, *budget);
        const std::string advice =
            search ? what_stops_tiling(*search, found.best)
                   : advise_on_tiling({program, pinned, settings, options, host_bytes, driver}, *budget,
                                      found.best.memory.peak);
        fail_to_fit(*budget, found.best,
                    is_export ? advice + ". Note that " + lack_of_backward(input) : advice);
      }
      result.log.warnings.emplace_back(
          "no plan was found within the default budget of 50%, so this one has the lowest peak found");
      budget = found.best.memory.peak;
      found.least_seconds = 0;
    }
    result.log.counts["budget_bytes"] = *budget;
    const bool is_tiled = search && !search->tilings().empty();
    if (is_tiled) {
      result.claim = Claim::SameUpToRounding;
      for (const tiling::Tiling& tiling : search->tilings()) report_tiling(tiling, result.log);
    } else if (search) {
      result.log.notes.emplace_back("nothing is tiled, as no tiling that was tried would save time");
    }
    const double pinned_seconds = cost_of(program, settings.device).seconds - before.cost.seconds;
    const double added =
        found.best.seconds - before.cost.seconds;  // in another order, a sum rounds differently
    summarize(source, found.best.program, before.cost.seconds,
              added > 1e-12 * before.cost.seconds ? added : 0,
              is_tiled ? std::nullopt : std::optional(pinned_seconds + found.least_seconds), result.log);
    curve.push_back({found.best.memory.peak, found.best.seconds});
    if (pinned.program && !settings.explain.empty())
      result.log.notes.emplace_back(
          "the values that the options recompute and offload select count as freed below, since their pins "
          "are applied first");
    result.log.explanations = explain_fit(program, search ? search->driver() : driver,
                                          search ? &*search : nullptr, found.best.schedule, pinned, settings);
    if (result.baseline) result.log.warnings.emplace_back(kSeededDropoutWarning);
    warn_of_estimated_scratch(found.best.program, *budget, result.log);
    result.program = std::move(found.best.program);
  }
  if (options.curve) {
    std::ranges::copy(search ? search->curve() : driver.curve(settings.device), std::back_inserter(curve));
    result.log.curve = frontier(std::move(curve));
  }
  return result;
}

}  // namespace graphopt
