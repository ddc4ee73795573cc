#include "fit/planner.hpp"

#include "frameworks/prepare.hpp"

namespace graphopt {

Planner::Planner(const Program& program, GpuSet gpus, const Pinned& pinned, const PassSettings& settings,
                 const FitOptions& options, std::int64_t host_bytes)
    : counted_(gpus.all() ? std::nullopt : std::optional(counting_only(program, gpus))),
      program_(counted_ ? *counted_ : program),
      pinned_(pinned),
      settings_(settings),
      options_(options),
      host_bytes_(host_bytes),
      plain_(program_, pinned, settings, options, host_bytes) {
  if (options.tile) tiles_.emplace(program_, pinned, settings, options, host_bytes, plain_);
}

// A search for a budget may end a little below the lowest peak, but not a twentieth below it.
FitDriver::Result Planner::fit(std::int64_t budget) {
  if (budget < hopeless_below_) return lowest();
  FitDriver::Result result = tiles_ ? tiles_->fit(budget) : plain_.fit(budget);
  if (const std::int64_t peak = result.best.memory.peak; peak > budget)
    hopeless_below_ = std::max(budget + 1, peak - peak / 20);
  return result;
}

std::optional<std::int64_t> Planner::estimate_peak_with_tiles(std::int64_t budget) {
  return TileSearch(program_, pinned_, settings_, options_, host_bytes_, plain_).estimate_peak(budget);
}

}  // namespace graphopt
