#pragma once

// One search for plans, with tiles or without, which can be asked for one budget after another.

#include "fit/tile_search.hpp"

namespace graphopt {

class Planner {
 public:
  /// It counts the memory of `gpus` alone, and so do the programs of its plans.
  Planner(const Program& program, GpuSet gpus, const Pinned& pinned, const PassSettings& settings,
          const FitOptions& options, std::int64_t host_bytes);

  // As those of FitDriver.
  FitDriver::Result fit(std::int64_t budget);
  FitDriver::Result lowest() { return tiles_ ? tiles_->lowest() : plain_.lowest(); }
  std::vector<CurvePoint> curve() { return tiles_ ? tiles_->curve() : plain_.curve(settings_.device); }

  /// Of a plan that is found with little work, and with a guess at the tiles.
  CurvePoint estimate(std::int64_t budget) {
    return tiles_ ? tiles_->estimate(budget) : plain_.estimate(budget);
  }

  /// Of a search without tiles: as `TileSearch::estimate_peak`.
  std::optional<std::int64_t> estimate_peak_with_tiles(std::int64_t budget);

  /// Of the latest plan.
  [[nodiscard]] const FitDriver& driver() const { return tiles_ ? tiles_->driver() : plain_; }

  /// Null without the option `tile`.
  [[nodiscard]] const TileSearch* tiles() const { return tiles_ ? &*tiles_ : nullptr; }

 private:
  std::optional<Program> counted_;  ///< Only if some GPU does not count.
  const Program& program_;
  const Pinned& pinned_;
  const PassSettings& settings_;
  const FitOptions& options_;
  std::int64_t host_bytes_;
  FitDriver plain_;
  std::optional<TileSearch> tiles_;
  std::int64_t hopeless_below_ = 0;
};

}  // namespace graphopt
