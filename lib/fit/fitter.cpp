#include "fit/fitter.hpp"

#include "frameworks/prepare.hpp"
#include "support/error.hpp"

namespace graphopt {
namespace {

/// What the search may offload, beside what `program` does already.
std::int64_t spare_host_bytes(const Program& program, const FitOptions& options) {
  if (!options.host_bytes || options.remat.apply.host_to_host) return 0;
  const std::int64_t bytes = *options.host_bytes - measure_memory(program).host_peak;
  if (bytes < 0) fail("what is offloaded already, or by the option offload, takes more than host_memory");
  return bytes;
}

GpuSet find_overfull(const std::vector<GpuRoom>& gpus) {
  GpuSet overfull;
  for (std::size_t i = 0; i < gpus.size(); ++i) overfull[i] = !gpus[i].fits();
  return overfull;
}

std::int64_t sum_over(const std::vector<GpuRoom>& gpus, GpuSet counted,
                      const std::function<std::int64_t(const GpuRoom&)>& bytes) {
  std::int64_t sum = 0;
  for (std::size_t i = 0; i < gpus.size(); ++i) sum += counted[i] ? bytes(gpus[i]) : 0;
  return sum;
}

}  // namespace

Fitter::Fitter(const Program& program, const Program* unplanned, const Pinned& pinned,
               const PassSettings& settings, const FitOptions& options)
    : program_(program),
      unplanned_(unplanned),
      pinned_(pinned),
      settings_(settings),
      options_(options),
      host_bytes_(spare_host_bytes(program, options)) {
  if (options.budget.is_of_gpus())
    loads_ = measure_loads(unplanned != nullptr ? *unplanned : program, options.budget.sizes.size());
}

Planner& Fitter::planner(GpuSet gpus) {
  return planners_.try_emplace(gpus, program_, gpus, pinned_, settings_, options_, host_bytes_).first->second;
}

FitOutcome Fitter::lowest() {
  FitOutcome outcome{.plan = planner().lowest(), .planner = &planner()};
  outcome.budget = outcome.plan->best.memory.peak;
  return outcome;
}

FitOutcome Fitter::fit(const std::vector<Aim>& aims) {
  FitOutcome outcome;
  for (const Aim& aim : aims) {
    outcome = options_.budget.is_of_gpus() ? fit_each(aim) : fit_together(aim);
    if (outcome.is_met) return outcome;
  }
  const FitOptions::Budget& budget = options_.budget;
  if (!options_.margins || budget.kind != FitOptions::Budget::Kind::FreeMemory || budget.allowance ||
      !outcome.plan)
    return outcome;
  std::vector<GpuRoom> gpus = outcome.gpus;
  for (GpuRoom& gpu : gpus) gpu.take_a_chance();
  if (find_overfull(gpus).any()) return outcome;
  outcome.is_met = true;
  outcome.gpus = std::move(gpus);
  outcome.budget = outcome.plan->best.memory.peak;
  outcome.plan->least_seconds = 0;
  return outcome;
}

FitOutcome Fitter::fit_together(const Aim& aim) {
  const std::int64_t budget = aim.sizes[0];
  const auto excess = [&](const Program& program) {
    return aim.late_limit ? peak_with_late_frees(program) - *aim.late_limit : 0;
  };
  if (unplanned_ != nullptr && measure_memory(*unplanned_).peak <= budget && excess(*unplanned_) <= 0)
    return {.budget = budget};
  if (!aim.is_searched) return {.is_met = false};
  FitDriver::Result plan = planner().fit(budget);
  const bool is_met = plan.best.memory.peak <= budget;
  // The search does not know of late frees, so it gets a budget that is lower by their excess.
  for (bool is_lowered = is_met; is_lowered && excess(plan.best.program) > 0;) {
    const std::int64_t lower = std::max<std::int64_t>(0, plan.best.memory.peak - excess(plan.best.program));
    FitDriver::Result other = planner().fit(lower);
    is_lowered = other.best.memory.peak <= lower;
    plan = other.best.memory.peak <= budget ? std::move(other) : planner().fit(budget);
    plan.least_seconds = 0;  // the bound is for another budget
  }
  return {is_met, std::move(plan), &planner(), budget};
}

// No plan would make room for the full allowance of a GPU on which the step allocates next to nothing.
std::vector<GpuRoom> Fitter::rooms_for(const std::vector<GpuLoad>& loads, const Sizes& sizes) const {
  const std::int64_t largest = std::ranges::max(loads_, {}, &GpuLoad::peak).peak;
  std::vector<GpuRoom> gpus;
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    GpuRoom& gpu = gpus.emplace_back(loads[i], sizes[i], options_.budget);
    if (!gpu.fits() && 16 * loads_[i].peak < largest) gpu.take_a_chance();
  }
  return gpus;
}

// The search knows one budget. It first gets that of the GPUs that are too full, so the others lose no time.
FitOutcome Fitter::fit_each(const Aim& aim) {
  const std::vector<GpuRoom> gpus = rooms_for(loads_, aim.sizes);
  const GpuSet overfull = find_overfull(gpus);
  if (overfull.none() && unplanned_ != nullptr)
    return {.budget = sum_over(gpus, GpuSet().set(), &GpuRoom::room), .gpus = gpus};
  if (!aim.is_searched) return {.is_met = false};
  if (overfull.any() && overfull.count() < gpus.size()) {
    if (FitOutcome outcome = lower_until_each_fits(aim.sizes, overfull); outcome.is_met) return outcome;
  }
  return lower_until_each_fits(aim.sizes, GpuSet().set());
}

FitOutcome Fitter::lower_until_each_fits(const Sizes& sizes, GpuSet counted) {
  // Fragmentation depends on the plan, so first assume a sixteenth.
  std::int64_t budget = sum_over(rooms_for(loads_, sizes), counted, [&](const GpuRoom& gpu) {
    if (gpu.fits()) return gpu.peak;
    if (options_.budget.allowance) return gpu.room();
    const std::int64_t room = gpu.room() + gpu.estimate.allocator;
    return std::min(room - room / 16, gpu.peak - 1);
  });
  for (int tries = 1;; ++tries) {
    FitDriver::Result plan = planner(counted).fit(std::max<std::int64_t>(budget, 0));
    AppliedPlan& best = plan.best;
    const std::int64_t peak = best.memory.peak;
    if (!counted.all()) {
      best.program = counting_only(std::move(best.program), GpuSet().set());
      best.memory = measure_memory(best.program);
    }
    std::vector<GpuRoom> gpus = rooms_for(measure_loads(best.program, sizes.size()), sizes);
    const GpuSet overfull = find_overfull(gpus);
    if (overfull.none() || peak > budget || (overfull & ~counted).any()) {
      if (best.memory.peak > budget)
        plan.least_seconds = 0;  // the bound is for a budget that this plan exceeds
      budget = overfull.none() ? std::max(budget, best.memory.peak)
                               : std::max<std::int64_t>(sum_over(gpus, counted, &GpuRoom::room), 0);
      return {overfull.none(), std::move(plan), &planner(counted), budget, std::move(gpus)};
    }
    // Each plan strands another amount, so it gives up only half of the excess, and more with each try.
    const std::int64_t excess =
        sum_over(gpus, overfull, [](const GpuRoom& gpu) { return gpu.peak - gpu.room(); });
    budget = peak - excess / 2 - tries * (peak / 100) - 1;
  }
}

}  // namespace graphopt
