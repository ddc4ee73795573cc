#pragma once

#include "plan/legalize.hpp"
#include "plan/problem.hpp"
#include "remat/remat.hpp"
#include "rewrite/pass_result.hpp"

namespace graphopt {

inline constexpr const char* kSeededDropoutWarning =
    "dropout now draws from inserted seeds, so its masks differ from the input's; the proof is against the "
    "input after the seed-dropout pass";

/// Throws if a dimension is unbound. For choices that would be wrong if it counted as 1.
void require_sizes(const Program& program);

/// Says that the program has no backward pass, and what adds one.
std::string lack_of_backward(const Program& program);

/// The pass's own rule for a value that it was free to decide on, or nothing if cost decided.
using PlanningRule = std::function<std::string(ValueId value, plan::Decision decision)>;

/// Says why a plan keeps, recomputes or offloads the values of `--explain`.
/// `problem` is `program` as the planner saw it.
std::vector<Remark> explain_plan(const Program& program, const plan::Problem& problem,
                                 const plan::Schedule& schedule, const Device& device,
                                 const std::vector<ValueId>& values, const PlanningRule& rule);

/// Gives each remark the scope and the size of its value.
void locate_remarks(const Program& program, const std::vector<ValueId>& values, std::vector<Remark>& remarks);

/// The values of `--explain`.
std::vector<ValueId> values_to_explain(const Program& program, const PassSettings& settings);

/// `h (4 KiB from op 3 (aten.relu.default))`.
std::string describe_value(const Program& program, ValueId value, OpId producer);

/// The shared state of a pass that keeps the program's order, and only decides what to keep, recompute or
/// offload: its problem, its graph, and the result so far.
class RematContext {
 public:
  RematContext(const Program& program, const RematOptions& options, const PassSettings& settings,
               bool may_offload = false);

  [[nodiscard]] const Program& program() const { return result_.baseline ? *result_.baseline : input_; }
  [[nodiscard]] bool has_backward() const { return problem_.backward_begin < problem_.node_count(); }
  [[nodiscard]] const plan::Problem& problem() const { return problem_; }
  const plan::Graph& graph();
  PassLog& log() { return result_.log; }

  /// Keeps an op's results instead of recomputing them.
  void exclude(OpId op);

  /// Keeps a value, even if its op is replayed for another result.
  void never_replace(ValueId value);

  plan::Schedule legalize(const plan::Decisions& requested);
  [[nodiscard]] Program apply(const plan::Schedule& schedule) const;

  // Each of these ends the pass.
  PassResult finish(const plan::Schedule& schedule, Program rewritten, const PlanningRule& rule = {});
  PassResult unchanged(const std::string& reason);
  PassResult unchanged_for_lack_of_backward();
  PassResult unchanged_as_peak_stays(const std::string& reason);

  /// The forward ops that can never be run again, by name and reason; empty if there are none.
  [[nodiscard]] std::string describe_obstacles() const;

 private:
  const Program& input_;
  ApplyOptions apply_;
  const PassSettings& settings_;
  bool may_offload_;
  PassResult result_;
  plan::Problem problem_;
  std::optional<plan::Graph> graph_;
};

}  // namespace graphopt
