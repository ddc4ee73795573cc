// Keeps only what crosses from one segment of the forward pass to the next, and computes the rest again
// when the backward pass gets there.

#include <fmt/format.h>

#include "analysis/memory.hpp"
#include "remat/segmentation.hpp"
#include "support/text.hpp"

namespace graphopt {
namespace {

// A checkpoint is poor if other values pass it, since they are held as well.
void hint_at_poor_checkpoints(RematContext& context, const Segmentation& segmentation) {
  const plan::Problem& problem = context.problem();
  const std::vector<OpId> last_read = plan::last_forward_reads(problem);
  const std::vector<std::int64_t> crossing = plan::crossing_bytes(problem, last_read);
  std::vector<bool> is_checkpoint(problem.tensors.size());
  for (const ValueId checkpoint : segmentation.checkpoints) is_checkpoint[problem.owner(checkpoint)] = true;

  constexpr std::size_t kMostHints = 3;
  std::size_t poor = 0;
  for (const plan::Segment segment : segmentation.segments.all) {
    std::vector<ValueId> held;
    for (OpId id = segment.begin; id < segment.end; ++id) {
      for (const ValueId result : problem.nodes[id].results) {
        const plan::Tensor& tensor = problem.tensors[result];
        if (last_read[result] < segment.end || is_checkpoint[result] || !tensor.owns_storage() ||
            problem.is_small_constant(result))
          continue;
        held.push_back(result);
      }
    }
    // Where the user named no checkpoint, the largest value that leaves the segment is meant.
    if (segmentation.checkpoints.empty() && !held.empty())
      held.erase(std::ranges::max_element(
          held, {}, [&](ValueId id) { return std::pair(problem.tensors[id].bytes, id); }));
    std::vector<std::string> passing;
    std::int64_t passing_bytes = 0;
    for (const ValueId id : held) {
      passing.push_back(context.program().label(id));
      passing_bytes += problem.tensors[id].bytes;
    }
    // Is there a much narrower place in the later half of the segment or as far after it?
    const OpId reach = (segment.end - segment.begin) / 2;
    OpId best = segment.end;
    for (OpId cut = segment.end - reach; cut <= std::min(segment.end + reach, problem.backward_begin - 1);
         ++cut) {
      if (crossing[cut] > 0 && crossing[cut] < crossing[best]) best = cut;
    }
    if (4 * passing_bytes < crossing[segment.end] || passing.empty() || ++poor > kMostHints) continue;
    std::string hint = fmt::format("the checkpoint after {} is poor: {} ({}) also cross it and are held",
                                   context.program().place(segment.end - 1), join_some(passing, 3),
                                   format_bytes(passing_bytes));
    if (best != segment.end)
      hint += fmt::format("; only {} cross after {}", format_bytes(crossing[best]),
                          context.program().place(best - 1));
    context.log().warnings.push_back(std::move(hint));
  }
  if (poor > kMostHints)
    context.log().warnings.push_back(
        fmt::format("{} more checkpoints are poor in the same way", poor - kMostHints));
}

}  // namespace

PassResult recompute(const Program& program, const RecomputeOptions& options, const PassSettings& settings) {
  RematContext context(program, options.remat, settings);
  if (!context.has_backward()) return context.unchanged_for_lack_of_backward();
  Segmentation segmentation = divide_forward_pass(context, options);
  std::vector<plan::Segment>& segments = segmentation.segments.all;
  const std::string obstacles = context.describe_obstacles();
  if (!obstacles.empty()) context.log().notes.push_back(obstacles);
  if (segmentation.is_automatic && segments.empty())
    return context.unchanged_as_peak_stays("no choice of checkpoints lowers the peak");
  apply_exclusions(context, options, segments);
  if (segments.empty()) return context.unchanged("no segment is left to recompute");
  if (!segmentation.is_automatic) hint_at_poor_checkpoints(context, segmentation);

  plan::Decisions decisions = plan::recompute_segments(context.problem(), segmentation.segments);
  for (const ValueId checkpoint : segmentation.checkpoints)
    decisions[context.problem().owner(checkpoint)] = plan::Decision::Keep;
  const plan::Schedule schedule = context.legalize(decisions);
  const std::size_t replays = plan::count_steps(schedule, plan::Step::Kind::Replay);
  if (replays == 0) {
    return context.unchanged(
        "what the backward pass reads from the segments leaves them, or cannot be recomputed");
  }

  // The planner's graph leaves out results that are built over their operands, so the program has the last
  // word.
  Program rewritten = context.apply(schedule);
  if (segmentation.is_automatic || options.remat.is_default) {
    const std::int64_t rise = measure_memory(rewritten).peak - measure_memory(context.program()).peak;
    if (segmentation.is_automatic && rise >= 0)
      return context.unchanged_as_peak_stays("no choice of checkpoints lowers the peak");
    if (rise > 0 && program.unbound.empty())
      return context.unchanged(fmt::format(
          "the marked segments would raise the peak by {}; segments=marked applies them anyway, and "
          "checkpoints=auto looks for others",
          format_bytes(rise)));
  }

  context.log().counts["segments"] = std::ssize(segments);
  context.log().notes.push_back(fmt::format("{} {}; {} recomputed", count_of(segments.size(), "segment"),
                                            segmentation.method, count_of(replays, "op")));
  for (const plan::Segment segment : segments) {
    context.log().decisions.push_back({fmt::format("ops {} to {}", segment.begin, segment.end - 1),
                                       "recomputed",
                                       "ends with " + context.program().place(segment.end - 1)});
  }
  const auto rule = [&](ValueId value, plan::Decision decision) -> std::string {
    const OpId producer = context.problem().tensors[value].producer;
    const auto segment = std::ranges::find_if(
        segments, [&](plan::Segment each) { return each.begin <= producer && producer < each.end; });
    if (segment == segments.end()) return "the value is in no recomputed segment";
    return fmt::format(
        "the value {} the segment of ops {} to {}",
        decision == plan::Decision::Keep ? "is a checkpoint of, or is read beyond," : "is inside",
        segment->begin, segment->end - 1);
  };
  return context.finish(schedule, std::move(rewritten), rule);
}

}  // namespace graphopt
