#include "remat/context.hpp"

#include <set>

#include "analysis/memory.hpp"
#include "analysis/selector.hpp"
#include "frameworks/framework.hpp"
#include "rewrite/apply.hpp"
#include "rewrite/build_problem.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace graphopt {

void require_sizes(const Program& program) {
  const std::vector<std::string>& unbound = program.unbound;
  if (unbound.empty()) return;
  fail("the pass needs the sizes of dynamic dimensions ({}); bind them as in --dim {}=32", join_some(unbound),
       unbound[0]);
}

std::string lack_of_backward(const Program& program) {
  return std::string("the program has no backward pass, so it saves nothing for one") +
         (framework_of(program).training ? "; the passes loss and backward{loss=loss} add one" : "");
}

RematContext::RematContext(const Program& program, const RematOptions& options, const PassSettings& settings,
                           bool may_offload)
    : input_(program), apply_(options.apply), settings_(settings), may_offload_(may_offload) {
  if (options.seeds_dropout) result_.baseline = seed_random_ops(program);
  problem_ = build_problem(this->program(), settings.device, plan::Ordering::Fixed);
  for (const std::string& selector : options.exclude) {
    for (const OpId op :
         within("exclude", [&] { return select(this->program(), selector, problem_.backward_begin); }).ops)
      exclude(op);
  }
}

const plan::Graph& RematContext::graph() {
  if (!graph_) graph_ = plan::build_graph(problem_, may_offload_);
  return *graph_;
}

void RematContext::exclude(OpId op) {
  problem_.nodes[op].replay.possible = false;
  graph_.reset();
}

void RematContext::never_replace(ValueId value) {
  problem_.tensors[value].replayable = false;
  graph_.reset();
}

plan::Schedule RematContext::legalize(const plan::Decisions& requested) {
  return plan::expand(problem_, graph(), plan::legalize(problem_, graph(), requested));
}

Program RematContext::apply(const plan::Schedule& schedule) const {
  return apply_schedule(program(), problem_, schedule, apply_);
}

PassResult RematContext::finish(const plan::Schedule& schedule, Program rewritten, const PlanningRule& rule) {
  log().counts["recomputed_ops"] =
      static_cast<std::int64_t>(plan::count_steps(schedule, plan::Step::Kind::Replay));
  if (result_.baseline) log().warnings.emplace_back(kSeededDropoutWarning);
  log().explanations = explain_plan(program(), problem_, schedule, settings_.device,
                                    values_to_explain(program(), settings_), rule);
  result_.program = std::move(rewritten);
  return std::move(result_);
}

PassResult RematContext::unchanged(const std::string& reason) {
  log().notes.push_back(reason);
  if (!settings_.explain.empty()) {
    log().explanations = explain_plan(program(), problem_, legalize(plan::Decisions(problem_.tensors.size())),
                                      settings_.device, values_to_explain(program(), settings_),
                                      [&](ValueId, plan::Decision) { return reason; });
  }
  return {.log = std::move(log())};
}

PassResult RematContext::unchanged_for_lack_of_backward() { return unchanged(lack_of_backward(program())); }

PassResult RematContext::unchanged_as_peak_stays(const std::string& reason) {
  const Memory memory = measure_memory(program());
  if (4 * memory.gradients <= memory.peak) return unchanged(reason);
  return unchanged(
      fmt::format("{}; {} of its {} are gradients, which fit can free sooner if the program has an update",
                  reason, format_bytes(memory.gradients), format_bytes(memory.peak)));
}

std::string RematContext::describe_obstacles() const {
  std::set<std::string> obstacles;
  for (OpId id = 0; id < problem_.backward_begin; ++id) {
    const Op& op = program().ops[id];
    const std::string_view obstacle = obstacle_to_replay(program(), op);
    const bool is_by_choice = op.metadata.keep || op.facts.kind == OpKind::SaveGenerator;
    if (!obstacle.empty() && !op.is_declaration() && !is_by_choice)
      obstacles.insert(fmt::format("{} ({})", op.name, obstacle));
  }
  return obstacles.empty() ? "" : "never run twice: " + join_some({obstacles.begin(), obstacles.end()});
}

}  // namespace graphopt
