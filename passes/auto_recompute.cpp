// Chooses what to recompute by a minimum cut between the forward and the backward pass.

#include "analysis/memory.hpp"
#include "analysis/selector.hpp"
#include "passes/rescheduling.hpp"
#include "plan/cuts.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace graphopt {
namespace {

/// Empty if the option is not given.
std::vector<bool> find_recomputable_ops(Rescheduling& job) {
  if (!job.options().given("recomputable_ops")) return {};
  std::vector<bool> listed(job.problem().backward_begin);
  std::vector<std::string> absent;
  for (const std::string& type : job.options().list("recomputable_ops")) {
    bool found = false;
    for (OpId id = 0; id < listed.size(); ++id) {
      if (op_type_matches(type, job.program().ops[id])) listed[id] = found = true;
    }
    if (!found) absent.push_back(type);
  }
  // People keep one list for many models, so only a list that misses altogether is an error.
  if (absent.size() == job.options().list("recomputable_ops").size())
    fail("recomputable_ops: no forward op is any of {}", join_some(absent));
  if (!absent.empty())
    job.log().warnings.push_back("recomputable_ops that the forward pass does not have: " +
                                 join_some(absent));
  return listed;
}

PassResult finish(Rescheduling job, const plan::Schedule& schedule, Program rewritten) {
  job.log().notes.push_back(count_of(plan::count_steps(schedule, plan::Step::Kind::Replay), "op") +
                            " recomputed");
  return std::move(job).finish(schedule, std::move(rewritten));
}

PassResult run_fusion_policy(Rescheduling job) {
  if (job.options().given("max_overhead")) fail("max_overhead belongs to policy=memory");
  if (!find_recomputable_ops(job).empty()) {
    const std::vector<std::string> types = job.options().list("recomputable_ops");
    for (OpId id = 0; id < job.problem().node_count(); ++id) {
      Fusion& fusion = job.problem().nodes[id].fusion;
      const bool listed = std::ranges::any_of(
          types, [&](const std::string& type) { return op_type_matches(type, job.program().ops[id]); });
      if (fusion == Fusion::Constant || (fusion == Fusion::Heavy && !listed)) continue;
      fusion = listed ? Fusion::Fusible : Fusion::Other;
    }
  }
  const plan::Schedule schedule =
      plan::make_schedule(job.problem(), plan::fusion_cut(job.problem(), job.options().flag("aggressive")));
  if (plan::count_steps(schedule, plan::Step::Kind::Replay) == 0) {
    return std::move(job).unchanged(
        "the fusion rules ban recomputing what the backward pass reads; they suit decomposed gradients");
  }
  job.rule = [](ValueId /*value*/, plan::Decision decision) -> std::string {
    return decision == plan::Decision::Keep ? "the lightest cut that the fusion rules allow goes through it"
                                            : "it is beyond the lightest cut that the fusion rules allow";
  };
  Program rewritten = job.apply(schedule);
  return finish(std::move(job), schedule, std::move(rewritten));
}

// Without a limit on time, 1% more of it has to buy 2% less memory.
plan::Candidate choose(const Rescheduling& job, const std::vector<plan::Candidate>& candidates) {
  const double seconds = candidates.front().outcome.seconds;
  if (job.options().given("max_overhead")) {
    return plan::best_within(job.problem(), candidates, seconds * (1 + job.options().number("max_overhead")));
  }
  return *std::ranges::min_element(candidates, {}, [&](const plan::Candidate& candidate) {
    const double slowdown = seconds > 0 ? candidate.outcome.seconds / seconds : 1;
    return std::pair(static_cast<double>(candidate.outcome.peak) * slowdown * slowdown, slowdown);
  });
}

std::int64_t peak_of(const Program& program) { return measure_memory(program, infer_phases(program)).peak; }

PassResult run_memory_policy(Rescheduling job) {
  const std::vector<bool> listed = find_recomputable_ops(job);
  for (OpId id = 0; id < listed.size(); ++id) {
    if (!listed[id]) job.exclude(id);
  }
  const std::vector<plan::Candidate> candidates = plan::sweep_prices(job.problem());
  const plan::Candidate best = plan::keep_tail(job.problem(), choose(job, candidates));
  const plan::Schedule schedule = plan::make_schedule(job.problem(), best.decisions);
  if (plan::count_steps(schedule, plan::Step::Kind::Replay) > 0) {
    Program rewritten = job.apply(schedule);
    if (peak_of(rewritten) < peak_of(job.program()))
      return finish(std::move(job), schedule, std::move(rewritten));
  }

  const plan::Outcome now = candidates.front().outcome;
  const plan::Outcome lowest =
      std::ranges::min_element(candidates, {}, [](const auto& c) { return c.outcome.peak; })->outcome;
  if (lowest.peak == now.peak || best.outcome.peak < now.peak) {
    const std::string obstacles = job.describe_obstacles(0, job.problem().backward_begin);
    return std::move(job).unchanged("no cut lowers the peak" + (obstacles.empty() ? "" : "; " + obstacles));
  }
  return std::move(job).unchanged(
      fmt::format("the best cut saves about {} for {:.1f}% more time; a max_overhead above that takes it",
                  format_bytes(now.peak - lowest.peak), 100 * (lowest.seconds / now.seconds - 1)));
}

PassResult run_auto_recompute(const PassInput& input) {
  const bool fusion = input.options.text("policy") == "fusion";
  if (!fusion && input.options.flag("aggressive")) fail("aggressive belongs to policy=fusion");
  Rescheduling job(input, true);
  if (!job.has_backward()) return std::move(job).unchanged_for_lack_of_backward();
  require_sizes(job.program());
  return fusion ? run_fusion_policy(std::move(job)) : run_memory_policy(std::move(job));
}

}  // namespace

Pass auto_recompute_pass() {
  using Kind = OptionSpec::Kind;
  return {"auto-recompute",
          "Choose what to recompute by a minimum cut. The default policy weighs memory against time and "
          "never raises the peak.",
          Claim::SameResults,
          {{"policy",
            Kind::Choice,
            "memory",
            "price bytes against time, or follow Paddle's rules for a fusing compiler",
            {"memory", "fusion"}},
           {"max_overhead", Kind::Number, "",
            "memory policy: take the lowest peak within this much added time, such as 10%"},
           {"aggressive", Kind::Flag, "false", "fusion policy: ban only random and compute-intensive ops"},
           {"recomputable_ops", Kind::List, "",
            "the op types that may be recomputed, in place of the policy's own choice"},
           exclude_option(),
           dropout_option(),
           fences_option()},
          run_auto_recompute};
}

}  // namespace graphopt
