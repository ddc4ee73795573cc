// Recomputes what a model's own checkpoints recompute in eager mode, so that a traced step starts from the
// peak that its user knows.

#include <fmt/format.h>

#include "remat/context.hpp"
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

}  // namespace

PassResult apply_checkpoints(const Program& program, const RematOptions& options,
                             const PassSettings& settings) {
  RematContext context(program, options, settings);
  if (!context.has_backward()) return context.unchanged_for_lack_of_backward();
  const plan::Schedule schedule = context.legalize(find_checkpointed_values(program, context.problem()));
  const std::size_t replays = plan::count_steps(schedule, plan::Step::Kind::Replay);
  if (replays == 0) return context.unchanged("no segment's gradient ops read what the segment makes");
  context.log().notes.push_back(fmt::format("{} recomputed", count_of(replays, "op")));
  return context.finish(schedule, context.apply(schedule));
}

}  // namespace graphopt
