// Recomputes what a model's own checkpoints recompute in eager mode, so that a traced step starts from the
// peak that its user knows.

#include <fmt/format.h>

#include "passes/rescheduling.hpp"
#include "support/text.hpp"

namespace graphopt {
namespace {

// A checkpoint saves its inputs and nothing that it makes. Such a value is still kept if another checkpoint
// takes it as an input, or if the gradient of an op outside reads it.
plan::Decisions find_checkpointed_values(const Program& program, const plan::Problem& problem) {
  const auto segment_of = [&](OpId op) {
    return op == kNone ? std::nullopt : program.ops[op].metadata.segment;
  };
  plan::Decisions decisions(problem.tensors.size(), plan::Decision::Keep);
  for (OpId id = 0; id < problem.node_count(); ++id) {
    const bool is_forward = id < problem.backward_begin;
    for (const plan::Read read : problem.nodes[id].reads) {
      const ValueId owner = problem.owner(read.tensor);
      if (segment_of(id) != segment_of(problem.tensors[owner].producer) && (segment_of(id) || !is_forward))
        decisions[owner] = plan::Decision::Keep;
    }
    for (const ValueId result : problem.nodes[id].results) {
      if (is_forward && segment_of(id) && !problem.is_small_constant(result))
        decisions[result] = plan::Decision::Recompute;
    }
  }
  return decisions;
}

PassResult run_apply_checkpoints(const PassInput& input) {
  Rescheduling job(input, false);
  if (!job.has_backward()) return std::move(job).unchanged_for_lack_of_backward();
  const plan::Schedule schedule =
      plan::make_schedule(job.problem(), find_checkpointed_values(job.program(), job.problem()));
  const std::size_t replays = plan::count_steps(schedule, plan::Step::Kind::Replay);
  if (replays == 0) return std::move(job).unchanged("no segment's gradient ops read what the segment makes");
  job.log().notes.push_back(fmt::format("{} recomputed", count_of(replays, "op")));
  Program rewritten = job.apply(schedule);
  return std::move(job).finish(schedule, std::move(rewritten));
}

}  // namespace

Pass apply_checkpoints_pass() {
  return {"apply-checkpoints",
          "Recompute exactly what the model's own torch.utils.checkpoint calls do. The PyTorch bridge runs "
          "it first.",
          Claim::SameResults,
          {fences_option()},
          run_apply_checkpoints};
}

}  // namespace graphopt
