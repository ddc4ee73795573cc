#pragma once

// What the passes that only choose a schedule have in common.

#include "analysis/phases.hpp"
#include "passes/explaining.hpp"
#include "plan/schedule.hpp"
#include "rewrite/apply.hpp"

namespace graphopt {

OptionSpec fences_option();
OptionSpec exclude_option();
OptionSpec dropout_option();
OptionSpec target_option();
std::string seeded_dropout_warning();

/// For choices that would be wrong if a dynamic dimension counted as 1.
void require_sizes(const Program& program);

/// A pass's program, posed as a problem, and the result in the making.
class Rescheduling {
 public:
  /// Obeys the `dropout` and `exclude` options if `recomputes`.
  Rescheduling(const PassInput& input, bool recomputes);

  [[nodiscard]] const Program& program() const {
    return result_.baseline ? *result_.baseline : input_.program;
  }
  [[nodiscard]] const Options& options() const { return input_.options; }
  [[nodiscard]] const plan::Problem& problem() const { return problem_; }
  [[nodiscard]] bool has_backward() const { return phases_.has_backward(); }
  plan::Problem& problem() { return problem_; }
  PassLog& log() { return result_.log; }

  /// Keeps an op's results instead of recomputing them.
  void exclude(OpId op) { problem_.nodes[op].replay.possible = false; }

  /// For `--explain`.
  PlanningRule rule;

  [[nodiscard]] Program apply(const plan::Schedule& schedule, bool host_to_host = false) const;
  PassResult finish(const plan::Schedule& schedule, Program rewritten) &&;
  PassResult unchanged(const std::string& reason) &&;
  PassResult unchanged_for_lack_of_backward() &&;

  /// The ops from `begin` to `end` that can never be run again, by name and reason; empty if there are none.
  [[nodiscard]] std::string describe_obstacles(OpId begin, OpId end) const;

 private:
  const PassInput& input_;
  PassResult result_;
  Phases phases_;
  plan::Problem problem_;
};

}  // namespace graphopt
