#include "fit/messages.hpp"

#include "fit/streaming.hpp"
#include "frameworks/framework.hpp"
#include "ir/profile.hpp"
#include "remat/context.hpp"
#include "support/assert.hpp"
#include "support/text.hpp"

namespace graphopt {
namespace {

/// Where the peak is, and what it is made of.
std::string describe_peak(const AppliedPlan& plan) {
  const Memory& memory = plan.memory;
  if (memory.peak_op == kNone) return "at no op";
  const Op& op = plan.program.ops[memory.peak_op];
  std::int64_t allocated = memory.scratch;
  for (Slot slot = 0; slot < op.results.size(); ++slot)
    allocated += op.facts.viewed_by(slot) == kNone ? plan.program.device_bytes_of(op.results[slot]) : 0;
  return fmt::format("at {}{}, which allocates {}{}", op.metadata.recomputed ? "a clone, " : "",
                     plan.program.place(memory.peak_op), format_bytes(allocated),
                     10 * memory.gradients < memory.peak
                         ? ""
                         : ". Gradients take " + format_bytes(memory.gradients) + " of the peak");
}

/// Whether the option `tile` would meet a budget that plain `fit` does not.
std::string advise_on_tiling(Planner& planner, std::int64_t budget, std::int64_t lowest) {
  const std::int64_t peak = planner.estimate_peak_with_tiles(budget).value_or(lowest);
  if (peak <= budget)
    return ". Try adding tile to fit's options: the step then fits, but sums round differently";
  if (peak >= lowest) return ". The option tile finds nothing lower in a short search";
  return fmt::format(". The option tile lowers the peak to {} in a short search, which is not enough",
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

std::int64_t largest_allowance(const std::vector<GpuRoom>& gpus) {
  return gpus.empty() ? 0 : std::ranges::max(gpus, {}, &GpuRoom::allowance).allowance;
}

std::string describe_overfull_gpu(const std::vector<GpuRoom>& gpus, const std::string& cause) {
  const auto gpu = std::ranges::find_if_not(gpus, &GpuRoom::fits);
  if (gpu->bytes < gpu->resident)
    return fmt::format("parameters, state and data alone take {}, which is more than device_memory",
                       format_bytes(gpu->resident));
  return fmt::format(
      "no plan was found for {} of {}. {} are resident, and the allowance for the context, scratch and the "
      "allocator is {}; allowance=SIZE changes that. The lowest peak found is {} ({} bytes){}, {}",
      gpus.size() == 1 ? "a GPU" : fmt::format("GPU {},", gpu - gpus.begin()), format_bytes(gpu->bytes),
      format_bytes(gpu->resident), format_bytes(gpu->allowance), format_bytes(gpu->peak), gpu->peak,
      gpus.size() == 1 ? "" : " there. That of all GPUs together is", cause);
}

/// `counts[key]` is the largest of `sizes`. Several GPUs also have their own, as `key_0`.
void count_by_gpu(const std::string& key, const Sizes& sizes, PassLog& log) {
  log.counts[key] = sizes.empty() ? 0 : std::ranges::max(sizes);
  for (std::size_t gpu = 0; sizes.size() > 1 && gpu < sizes.size(); ++gpu)
    log.counts[fmt::format("{}_{}", key, gpu)] = sizes[gpu];
}

}  // namespace

Error refusal_of(const FitOutcome& outcome, const FitOptions& options, const std::string& note) {
  GRAPHOPT_ASSERT(outcome.plan.has_value());
  const AppliedPlan& lowest = outcome.plan->best;
  const std::int64_t peak = lowest.memory.peak;
  const TileSearch* tiles = outcome.planner->tiles();
  const std::string cause =
      describe_peak(lowest) + (tiles != nullptr ? what_stops_tiling(*tiles, lowest) : "");
  const bool host_may_help =
      lowest.program.streams() || !find_streamable_inputs(lowest.program).empty() ||
      std::ranges::none_of(outcome.gpus, [](const GpuRoom& gpu) { return gpu.bytes < gpu.resident; });
  const std::string_view of_host = options.host_bytes ? "a larger host_memory, " : "the option host_memory, ";
  // A hundredth more stays above the peak when it is rounded to three digits.
  const std::string advice = fmt::format(
      ". Try a smaller batch, {}or {}", host_may_help ? of_host : "",
      options.budget.is_of_gpus() ? "a larger GPU" : "a budget of " + format_bytes(peak + peak / 100));
  if (options.budget.is_of_gpus())
    return {describe_overfull_gpu(outcome.gpus, cause) + advice,
            {peak, cause, largest_allowance(outcome.gpus)}};
  const std::string of_tiles =
      tiles != nullptr ? "" : advise_on_tiling(*outcome.planner, outcome.budget, peak);
  return {
      fmt::format("no plan was found within {} ({} bytes). The lowest peak found is {} ({} bytes), {}{}{}",
                  format_bytes(outcome.budget), outcome.budget, format_bytes(peak), peak, cause, note,
                  of_tiles + (of_tiles.starts_with(". Try") ? "" : advice)),
      {peak, cause}};
}

void report_allowances(const Program& input, const FitOutcome& outcome, const FitOptions& options,
                       PassLog& log) {
  const std::vector<GpuRoom>& gpus = outcome.gpus;
  Sizes allowances;
  for (const GpuRoom& gpu : gpus) {
    std::string parts;
    if (gpu.allowance == gpu.estimate.total() && !options.budget.allowance) {
      const auto [context, scratch, allocator] = gpu.estimate;
      parts = fmt::format(": {} for the context, {} for kernels' scratch and {} for the allocator",
                          format_bytes(context), format_bytes(scratch), format_bytes(allocator));
      if (gpu.allowance == largest_allowance(gpus))
        log.counts.insert(
            {{"context_bytes", context}, {"scratch_bytes", scratch}, {"allocator_bytes", allocator}});
    }
    log.notes.push_back(fmt::format("of {}'s {}, {} are resident, and the allowance is {}{}",
                                    gpus.size() == 1 ? "the GPU" : fmt::format("GPU {}", allowances.size()),
                                    format_bytes(gpu.bytes), format_bytes(gpu.resident),
                                    format_bytes(gpu.allowance), parts));
    allowances.push_back(gpu.allowance);
  }
  if (options.margins || !gpus.empty()) count_by_gpu("allowance_bytes", allowances, log);
  for (const GpuRoom& gpu : gpus) {
    if (const std::int64_t lack = gpu.estimate.total() - gpu.allowance; lack > 0 && !options.budget.allowance)
      log.counts["missing_allowance_bytes"] += lack;
  }
  if (options.budget.kind == FitOptions::Budget::Kind::DeviceMemory && infer_phases(input).has_backward() &&
      std::ranges::none_of(input.ops, [](const Op& op) { return op.facts.update.has_value(); }))
    log.warnings.emplace_back(
        "the program has no update, so an optimizer's state is not counted; subtract the state's size from "
        "device_memory");
}

void report_least_memory(const Program& lowest, PassLog& log) {
  Sizes free;
  Sizes whole;
  for (const GpuLoad& load : measure_loads(lowest, lowest.gpu_count())) {
    free.push_back(least_free_memory(load));
    whole.push_back(least_device_memory(load));
  }
  count_by_gpu("free_memory_bytes", free, log);
  count_by_gpu("needed_device_bytes", whole, log);
}

void summarize_plan(const Program& before, const Program& after, double seconds, double added,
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
  const auto percent = [&](double part) { return three_digits(seconds > 0 ? 100 * part / seconds : 0); };
  log.notes.push_back(fmt::format("planned for {}: {} recomputed, {} offloaded",
                                  format_bytes(log.counts["budget_bytes"]), count_of(clones, "op"),
                                  count_of(copies, "value")));
  if (!bound) return log.notes.push_back(fmt::format("adds {}% time", percent(added)));
  log.notes.push_back(
      !is_bounded
          ? fmt::format("adds {}% time, which is less than recomputation alone can reach", percent(added))
          : fmt::format("adds {}% time; the lower bound for reordering and recomputation is {}%",
                        percent(added), percent(least)));
}

std::vector<Remark> explain_fit(const Program& program, const Planner& planner,
                                const plan::Schedule& schedule, const Pinned& pinned,
                                const PassSettings& settings) {
  const FitDriver& driver = planner.driver();
  const TileSearch* search = planner.tiles();
  const std::vector<ValueId> values = values_to_explain(program, settings);
  const auto pin_of = [&](ValueId value, plan::Decision /*decision*/) {
    return std::ranges::count(pinned.kept, value) > 0 ? "the option keep selects the value" : "";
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
                    "the value is made tile by tile, or no longer needed"};
      for (const tiling::Tiling& tiling : search->tilings())
        remarks[i].detail = describe_tiles(tiling, value).value_or(remarks[i].detail);
    } else if (before[value] != kNone && remarks[i].action != "view" && remarks[i].action != "resident") {
      const std::string reason = tiling::why_whole(search->tileable(), value);
      remarks[i].detail +=
          "; the value is not tiled: " + (reason.empty() ? "tiles would cost more time" : reason);
    }
  }
  locate_remarks(program, values, remarks);
  return remarks;
}

// An estimate that is small beside the budget does no harm if it is wrong.
void warn_of_estimated_scratch(const Program& program, std::int64_t budget, PassLog& log) {
  if (program.profile && program.profile->extrapolates) return;  // it is from the framework
  const OpTable& records = framework_of(program).ops;
  OpId largest = kNone;
  std::int64_t bytes = budget / 10;
  for (OpId id = 0; id < program.op_count(); ++id) {
    const Op& op = program.ops[id];
    if (op.facts.scratch_bytes <= bytes || op.facts.kernel != KernelKind::Unknown) continue;
    if (const OpRecord* record = records.match(op); record != nullptr && record->queries != kNone) continue;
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

}  // namespace graphopt
