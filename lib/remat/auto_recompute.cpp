// Chooses what to recompute by a minimum cut between the forward and the backward pass.

#include "analysis/memory.hpp"
#include "analysis/selector.hpp"
#include "plan/cuts.hpp"
#include "remat/context.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace graphopt {
namespace {

/// By op: whether it is of one of `types`. Empty if there are none.
std::vector<bool> find_listed_ops(RematContext& context, const std::vector<std::string>& types) {
  if (types.empty()) return {};
  std::vector<bool> listed(context.problem().node_count());
  std::vector<std::string> absent;
  for (const std::string& type : types) {
    bool found = false;
    for (OpId id = 0; id < listed.size(); ++id) {
      if (!op_type_matches(type, context.program().ops[id])) continue;
      listed[id] = true;
      found |= id < context.problem().backward_begin;
    }
    if (!found) absent.push_back(type);
  }
  // People keep one list for many models, so only a list that misses altogether is an error.
  if (absent.size() == types.size()) fail("recomputable_ops: no forward op is any of {}", join_some(absent));
  if (!absent.empty())
    context.log().warnings.push_back("recomputable_ops that the forward pass does not have: " +
                                     join_some(absent));
  return listed;
}

PassResult finish(RematContext& context, const plan::Schedule& schedule, Program rewritten,
                  const PlanningRule& rule = {}) {
  context.log().notes.push_back(count_of(plan::count_steps(schedule, plan::Step::Kind::Replay), "op") +
                                " recomputed");
  return context.finish(schedule, std::move(rewritten), rule);
}

PassResult run_fusion_policy(RematContext& context, const std::vector<bool>& listed, bool aggressive) {
  plan::Problem problem = context.problem();
  for (OpId id = 0; id < listed.size(); ++id) {
    Fusion& fusion = problem.nodes[id].fusion;
    if (fusion == Fusion::Constant || (fusion == Fusion::Heavy && !listed[id])) continue;
    fusion = listed[id] ? Fusion::Fusible : Fusion::Other;
  }
  const plan::Schedule schedule = context.legalize(plan::fusion_cut(problem, aggressive));
  if (plan::count_steps(schedule, plan::Step::Kind::Replay) == 0) {
    return context.unchanged(
        "the fusion rules ban recomputing what the backward pass reads; they suit decomposed gradients");
  }
  return finish(context, schedule, context.apply(schedule), [](ValueId /*value*/, plan::Decision decision) {
    return decision == plan::Decision::Keep
               ? "the minimum cut that the fusion rules allow saves the value"
               : "the value comes after the minimum cut that the fusion rules allow";
  });
}

// Without a limit on time, 1% more of it has to buy 2% less memory.
plan::Candidate choose(RematContext& context, const std::vector<plan::Candidate>& candidates,
                       std::optional<double> max_overhead) {
  const double seconds = candidates.front().seconds;
  if (max_overhead)
    return plan::best_within(context.problem(), context.graph(), candidates, seconds * (1 + *max_overhead));
  return *std::ranges::min_element(candidates, {}, [&](const plan::Candidate& candidate) {
    const double slowdown = seconds > 0 ? candidate.seconds / seconds : 1;
    return std::pair(static_cast<double>(candidate.peak) * slowdown * slowdown, slowdown);
  });
}

PassResult run_memory_policy(RematContext& context, const std::vector<bool>& listed,
                             std::optional<double> max_overhead) {
  const plan::Problem& problem = context.problem();
  const auto is_view = [&](ValueId result) { return problem.tensors[result].is_view; };
  for (OpId id = 0; id < listed.size(); ++id) {
    if (!listed[id] && !std::ranges::all_of(problem.nodes[id].results, is_view)) context.exclude(id);
  }
  const std::vector<plan::Candidate> candidates = plan::sweep_prices(problem, context.graph());
  const plan::Candidate best =
      plan::keep_tail(problem, context.graph(), choose(context, candidates, max_overhead));
  const plan::Schedule schedule = context.legalize(best.decisions);
  if (plan::count_steps(schedule, plan::Step::Kind::Replay) > 0) {
    Program rewritten = context.apply(schedule);
    if (measure_memory(rewritten).peak < measure_memory(context.program()).peak)
      return finish(context, schedule, std::move(rewritten));
  }

  const plan::Candidate& now = candidates.front();
  const plan::Candidate& lowest = *std::ranges::min_element(candidates, {}, &plan::Candidate::peak);
  if (lowest.peak == now.peak || best.peak < now.peak) {
    const std::string obstacles = context.describe_obstacles();
    return context.unchanged_as_peak_stays("no cut lowers the peak" +
                                           (obstacles.empty() ? "" : "; " + obstacles));
  }
  return context.unchanged(
      fmt::format("the best cut saves about {} for {:.1f}% more time; try a larger max_overhead",
                  format_bytes(now.peak - lowest.peak), 100 * (lowest.seconds / now.seconds - 1)));
}

}  // namespace

PassResult auto_recompute(const Program& program, const AutoRecomputeOptions& options,
                          const PassSettings& settings) {
  if (!options.follows_fusion_rules && options.aggressive) fail("aggressive belongs to policy=fusion");
  if (options.follows_fusion_rules && options.max_overhead) fail("max_overhead belongs to policy=memory");
  RematContext context(program, options.remat, settings);
  if (!context.has_backward()) return context.unchanged_for_lack_of_backward();
  require_sizes(context.program());
  const std::vector<bool> listed = find_listed_ops(context, options.recomputable_ops);
  return options.follows_fusion_rules ? run_fusion_policy(context, listed, options.aggressive)
                                      : run_memory_policy(context, listed, options.max_overhead);
}

}  // namespace graphopt
