#pragma once

// Runs the search on a program, and holds each plan to the true peak of the program that it gives.

#include "analysis/memory.hpp"
#include "passes/pins.hpp"
#include "plan/search/search.hpp"

namespace graphopt {

struct Fitted {
  Program program;
  plan::Schedule schedule;
  Memory memory;
  double seconds = 0;
};

class Fitter {
 public:
  /// `host_bytes` is what may be offloaded.
  Fitter(const Program& program, const Pinned& pinned, const PipelineSettings& settings,
         const ApplyOptions& options, std::int64_t host_bytes);

  struct Result {
    Fitted best;               ///< Over the budget only if no plan is within it, and then the smallest.
    double least_seconds = 0;  ///< That any plan adds, if it offloads nothing.
  };
  Result fit(std::int64_t budget, std::int64_t effort);

  /// The same whatever was asked before, so a budget that has been reported as the lowest can be met.
  std::int64_t lowest_peak();

  /// Plans down to the lowest peak, each found with a fraction of the usual work.
  std::vector<CurvePoint> curve();

  [[nodiscard]] const plan::Problem& problem() const { return problem_; }

 private:
  /// One way of going about it: how much to ask of the link, and how much memory to spare for its sake.
  struct Attempt {
    plan::Goal goal;
    std::int64_t spare = 0;
    plan::Plan plan;
  };

  [[nodiscard]] plan::Link link(double share) const;
  [[nodiscard]] std::vector<Attempt> make_attempts(std::int64_t budget) const;
  [[nodiscard]] Fitted improve(Attempt& attempt, std::int64_t budget, std::uint64_t round) const;
  [[nodiscard]] Fitted realise(const plan::Plan& plan, std::int64_t budget, std::int64_t spare) const;
  const std::vector<plan::Plan>& descent();

  const Program& program_;
  const PipelineSettings& settings_;
  ApplyOptions options_;
  std::int64_t host_bytes_;
  plan::Problem problem_;
  plan::Graph graph_;
  plan::Search search_;
  std::vector<plan::Plan> descent_;
};

}  // namespace graphopt
