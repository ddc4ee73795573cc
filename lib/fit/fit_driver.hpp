#pragma once

// Runs the search on a program, and holds each plan to the measured peak of the rewritten program.

#include "analysis/memory.hpp"
#include "fit/pins.hpp"
#include "plan/search/search.hpp"

namespace graphopt {

struct AppliedPlan {
  Program program;
  plan::Schedule schedule;
  Memory memory;
  double seconds = 0;
};

class FitDriver {
 public:
  /// `host_bytes` is what may be offloaded.
  FitDriver(const Program& program, const Pinned& pinned, const PassSettings& settings,
            const FitOptions& options, std::int64_t host_bytes);

  struct Result {
    AppliedPlan best;          ///< Over the budget only if no plan is within it, and then that of `lowest`.
    double least_seconds = 0;  ///< That any plan adds, if it offloads nothing.
  };
  Result fit(std::int64_t budget) { return search(budget, false); }

  /// The plan with the lowest peak found. It does not depend on any budget, and `fit` falls back on it, so
  /// its peak can always be asked for.
  const Result& lowest();

  /// Plans down to the lowest peak, each found with a fraction of the usual work.
  std::vector<CurvePoint> curve(const Device& device);

  /// The peak and time of a plan that is found with a small part of the usual work, and is not applied.
  [[nodiscard]] CurvePoint estimate(std::int64_t budget) const;

  /// No plan has a lower peak.
  [[nodiscard]] std::int64_t least_peak() const { return plan::least_peak(graph_); }

  [[nodiscard]] const Program& program() const { return program_; }
  [[nodiscard]] const plan::Problem& problem() const { return problem_; }

 private:
  /// One line of search: what it assumes of transfers, and the memory that it leaves free to overlap them.
  struct Strategy {
    plan::Goal goal;
    std::int64_t headroom = 0;
    plan::Plan plan;
  };

  [[nodiscard]] plan::TransferModel transfers(double hidden_share) const;
  [[nodiscard]] std::vector<Strategy> make_strategies(std::int64_t budget) const;
  Result search(std::int64_t budget, bool is_for_lowest);
  [[nodiscard]] AppliedPlan improve(Strategy& strategy, std::int64_t budget, std::uint64_t round) const;
  [[nodiscard]] AppliedPlan apply_plan(const plan::Plan& plan, std::int64_t budget,
                                       std::int64_t headroom) const;
  const std::vector<plan::Plan>& descent();

  void avoid_fragmentation(AppliedPlan& best);

  const Program& program_;
  const PassSettings& settings_;
  ApplyOptions options_;
  std::int64_t rounds_;
  double work_;  ///< Of each round, as a share of a full one.
  bool has_margins_;
  std::int64_t host_bytes_;
  bool overlaps_transfers_;
  bool streams_;
  plan::Problem problem_;
  plan::Graph graph_;
  plan::Order first_;  ///< The runs alone.
  std::vector<plan::Plan> descent_;
  std::optional<Result> lowest_;
};

}  // namespace graphopt
