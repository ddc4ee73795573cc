#pragma once

// Chooses what `fit` tiles. Each choice is a program of its own, which a FitDriver then plans like any other.

#include "fit/fit_driver.hpp"
#include "tiling/tiling.hpp"

namespace graphopt {

class TileSearch {
 public:
  /// `plain` is the driver of `program` as it is.
  TileSearch(const Program& program, const Pinned& pinned, const PassSettings& settings,
             const FitOptions& options, std::int64_t host_bytes, FitDriver& plain);

  // As those of FitDriver.
  FitDriver::Result fit(std::int64_t budget);
  FitDriver::Result lowest();
  std::vector<CurvePoint> curve();
  CurvePoint estimate(std::int64_t budget);

  /// The peak of the tiling that a short search finds best for the budget. Nothing if there is no region to
  /// cut.
  std::optional<std::int64_t> estimate_peak(std::int64_t budget);

  // These are about the latest result.
  [[nodiscard]] const FitDriver& driver() const { return chosen_ ? chosen_->driver : plain_; }
  [[nodiscard]] std::span<const tiling::Tiling> tilings() const {
    return chosen_ ? std::span(chosen_->tilings) : std::span<const tiling::Tiling>();
  }

  /// The regions of the program as it is.
  [[nodiscard]] const tiling::Tileable& tileable() const { return *regions_; }

 private:
  struct Candidate {
    Candidate(std::vector<tiling::Tiling> steps, Program tiled, const TileSearch& search);

    std::vector<tiling::Tiling> tilings;  ///< Each is applied to the result of the one before.
    Program program;
    FitDriver driver;
  };
  struct Scored {
    std::shared_ptr<Candidate> candidate;  ///< Null for the program as it is.
    CurvePoint estimate;
  };

  [[nodiscard]] std::shared_ptr<Candidate> make_candidate(std::vector<tiling::Tiling> tilings) const;
  Scored search(std::int64_t budget);
  Scored score(std::vector<tiling::Tiling> tilings, std::int64_t budget);
  Scored climb(std::vector<tiling::Tiling> tilings, std::int64_t budget);
  void try_micro_batches(std::int64_t budget, Scored& best);
  const std::shared_ptr<const tiling::Tileable>& batches();
  const std::shared_ptr<Candidate>& finest();
  FitDriver::Result choose(std::shared_ptr<Candidate> candidate, FitDriver::Result result);

  const Program& program_;
  const Pinned& pinned_;
  const Device& device_;
  PassSettings settings_;  ///< In which no launch is free.
  const FitOptions& options_;
  std::int64_t host_bytes_;
  FitDriver& plain_;
  std::shared_ptr<const tiling::Tileable> regions_;
  std::shared_ptr<const tiling::Tileable> batches_;
  std::optional<std::shared_ptr<Candidate>> finest_;
  std::shared_ptr<Candidate> chosen_;
  std::int64_t work_left_ = 0;  ///< In ops of the programs that are still to be scored.
};

}  // namespace graphopt
