#include "passes/rescheduling.hpp"

#include <set>

#include "analysis/selector.hpp"
#include "rewrite/pose.hpp"
#include "rewrite/rng_seeds.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace graphopt {

OptionSpec fences_option() {
  return {"fences", OptionSpec::Kind::Flag, "true",
          "add no-op writes that stop Paddle's executor from running the new ops early"};
}

OptionSpec exclude_option() {
  return {"exclude", OptionSpec::Kind::List, "", "selectors of ops that are never recomputed"};
}

OptionSpec dropout_option() {
  return {"dropout",
          OptionSpec::Kind::Choice,
          "mask",
          "keep dropout's mask, with identical results, or replay it from an inserted seed",
          {"mask", "seed"}};
}

OptionSpec target_option() {
  return {"target",
          OptionSpec::Kind::Choice,
          "gpu",
          "the build that will run the program; on cpu, copies to the host save nothing",
          {"gpu", "cpu"}};
}

std::string seeded_dropout_warning() {
  return "dropout now draws from inserted seeds, so its masks differ from the input's; the proof is against "
         "the "
         "input after the seed-dropout pass";
}

Rescheduling::Rescheduling(const PassInput& input, bool recomputes) : input_(input) {
  if (recomputes && options().text("dropout") == "seed") result_.baseline = seed_random_ops(input.program);
  phases_ = infer_phases(program());
  problem_ = pose_problem(program(), phases_, input.device);
  if (!recomputes) return;
  for (const std::string& selector : options().list("exclude")) {
    for (const OpId op :
         within("exclude", [&] { return select(program(), selector, phases_.backward_begin); }).ops)
      exclude(op);
  }
}

void require_sizes(const Program& program) {
  const std::vector<std::string>& unbound = program.unbound;
  if (unbound.empty()) return;
  fail("it needs the sizes of dynamic dimensions ({}); bind them as in --dim {}=32", join_some(unbound),
       unbound[0]);
}

Program Rescheduling::apply(const plan::Schedule& schedule, bool host_to_host) const {
  return apply_schedule(program(), problem_, schedule,
                        {.fences = options().flag("fences"), .host_to_host = host_to_host});
}

PassResult Rescheduling::finish(const plan::Schedule& schedule, Program rewritten) && {
  log().counts["recomputed_ops"] =
      static_cast<std::int64_t>(plan::count_steps(schedule, plan::Step::Kind::Replay));
  if (result_.baseline) log().warnings.push_back(seeded_dropout_warning());
  log().explanations = explain_plan(program(), problem_, schedule, input_.settings, rule);
  result_.program = std::move(rewritten);
  return std::move(result_);
}

PassResult Rescheduling::unchanged(const std::string& reason) && {
  log().notes.push_back(reason);
  if (!input_.settings.explain.empty()) {
    const plan::Schedule plain = plan::make_schedule(problem_, plan::Decisions(problem_.tensors.size()));
    log().explanations = explain_plan(program(), problem_, plain, input_.settings,
                                      [&](ValueId, plan::Decision) { return reason; });
  }
  return {.log = std::move(log())};
}

PassResult Rescheduling::unchanged_for_lack_of_backward() && {
  return std::move(*this).unchanged("the program has no backward pass, so it saves nothing for one");
}

std::string Rescheduling::describe_obstacles(OpId begin, OpId end) const {
  std::set<std::string> obstacles;
  for (OpId id = begin; id < end; ++id) {
    const Op& op = program().ops[id];
    const std::string_view obstacle = obstacle_to_replay(program(), op);
    const bool is_by_choice = op.metadata.keep || op.facts.kind == OpKind::SaveGenerator;
    if (!obstacle.empty() && !op.is_declaration() && !is_by_choice)
      obstacles.insert(fmt::format("{} ({})", op.name, obstacle));
  }
  return obstacles.empty() ? "" : "never run twice: " + join_some({obstacles.begin(), obstacles.end()});
}

}  // namespace graphopt
