#pragma once

// Asks planners for one budget after another, until a plan meets an aim.

#include <unordered_map>

#include "fit/margins.hpp"
#include "fit/planner.hpp"

namespace graphopt {

struct FitOutcome {
  bool is_met = true;
  std::optional<FitDriver::Result> plan;  ///< Nothing for the program as it is. If unmet, the lowest peak's.
  Planner* planner = nullptr;             ///< That found it.
  std::int64_t budget = 0;                ///< For the peak of all GPUs together.
  std::vector<GpuRoom> gpus;              ///< Only for a budget that is of GPUs.
};

class Fitter {
 public:
  /// `program` has the pins applied. `unplanned` is what runs if no plan is needed, or null if one is.
  Fitter(const Program& program, const Program* unplanned, const Pinned& pinned, const PassSettings& settings,
         const FitOptions& options);

  /// Meets the first of `aims` that it can.
  FitOutcome fit(const std::vector<Aim>& aims);
  FitOutcome lowest();

  Planner& planner(GpuSet gpus = GpuSet().set());

 private:
  FitOutcome fit_together(const Aim& aim);
  FitOutcome fit_each(const Aim& aim);
  FitOutcome lower_until_each_fits(const Sizes& sizes, GpuSet counted);
  [[nodiscard]] std::vector<GpuRoom> rooms_for(const std::vector<GpuLoad>& loads, const Sizes& sizes) const;

  const Program& program_;
  const Program* unplanned_;
  const Pinned& pinned_;
  const PassSettings& settings_;
  const FitOptions& options_;
  std::int64_t host_bytes_;
  std::vector<GpuLoad> loads_;  ///< Before planning, and only for a budget that is of GPUs.
  std::unordered_map<GpuSet, Planner> planners_;
};

}  // namespace graphopt
