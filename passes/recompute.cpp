// Keeps only what crosses from one segment of the forward pass to the next, and computes the rest again
// when the backward pass gets there.

#include <fmt/format.h>

#include "passes/segmentation.hpp"
#include "support/text.hpp"

namespace graphopt {
namespace {

// A checkpoint is poor if other values pass it, since they are held as well.
void hint_at_poor_checkpoints(Rescheduling& job, const Segmentation& division) {
  const plan::Problem& problem = job.problem();
  const std::vector<OpId> last_read = plan::last_forward_reads(problem);
  const std::vector<std::int64_t> crossing = plan::crossing_bytes(problem);
  std::vector<bool> is_checkpoint(problem.tensors.size());
  for (const ValueId checkpoint : division.checkpoints) is_checkpoint[problem.owner(checkpoint)] = true;

  constexpr std::size_t kMostHints = 3;
  std::size_t poor = 0;
  for (const plan::Segment segment : division.segments) {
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
    if (division.checkpoints.empty() && !held.empty())
      held.erase(std::ranges::max_element(
          held, {}, [&](ValueId id) { return std::pair(problem.tensors[id].bytes, id); }));
    std::vector<std::string> passing;
    std::int64_t passing_bytes = 0;
    for (const ValueId id : held) {
      passing.push_back(job.program().label(id));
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
    std::string hint =
        fmt::format("the checkpoint after {} is poor: {} ({}) also cross it and are held",
                    job.program().place(segment.end - 1), join_some(passing, 3), format_bytes(passing_bytes));
    if (best != segment.end)
      hint += fmt::format("; only {} cross after {}", format_bytes(crossing[best]),
                          job.program().place(best - 1));
    job.log().warnings.push_back(std::move(hint));
  }
  if (poor > kMostHints)
    job.log().warnings.push_back(
        fmt::format("{} more checkpoints are poor in the same way", poor - kMostHints));
}

PassResult run_recompute(const PassInput& input) {
  Rescheduling job(input, true);
  if (!job.has_backward()) return std::move(job).unchanged_for_lack_of_backward();
  Segmentation division = divide_forward_pass(job);
  const std::string obstacles = job.describe_obstacles(0, job.problem().backward_begin);
  if (!obstacles.empty()) job.log().notes.push_back(obstacles);
  if (division.is_automatic && division.segments.empty())
    return std::move(job).unchanged("no choice of checkpoints lowers the peak");
  refine(job, division.segments);
  if (division.segments.empty()) return std::move(job).unchanged("no segment is left to recompute");
  if (!division.is_automatic) hint_at_poor_checkpoints(job, division);

  plan::Decisions decisions = plan::recompute_segments(job.problem(), division.segments);
  for (const ValueId checkpoint : division.checkpoints)
    decisions[job.problem().owner(checkpoint)] = plan::Decision::Keep;
  const plan::Schedule schedule = plan::make_schedule(job.problem(), decisions);
  const std::size_t replays = plan::count_steps(schedule, plan::Step::Kind::Replay);
  if (replays == 0) {
    return std::move(job).unchanged(
        "what the backward pass reads from the segments leaves them, or cannot be recomputed");
  }

  job.log().counts["segments"] = std::ssize(division.segments);
  job.log().notes.push_back(fmt::format("{} {}; {} recomputed", count_of(division.segments.size(), "segment"),
                                        division.method, count_of(replays, "op")));
  for (const plan::Segment segment : division.segments) {
    job.log().decisions.push_back({fmt::format("ops {} to {}", segment.begin, segment.end - 1), "recomputed",
                                   "ends with " + job.program().place(segment.end - 1)});
  }
  job.rule = [&](ValueId value, plan::Decision decision) -> std::string {
    const OpId producer = job.problem().tensors[value].producer;
    const auto segment = std::ranges::find_if(
        division.segments, [&](plan::Segment each) { return each.begin <= producer && producer < each.end; });
    if (segment == division.segments.end()) return "it is in no segment that is recomputed";
    return fmt::format(
        "it {} the segment of ops {} to {}",
        decision == plan::Decision::Keep ? "is a checkpoint of, or is read beyond," : "is inside",
        segment->begin, segment->end - 1);
  };
  Program rewritten = job.apply(schedule);
  return std::move(job).finish(schedule, std::move(rewritten));
}

}  // namespace

Pass recompute_pass() {
  using Kind = OptionSpec::Kind;
  return {
      "recompute",
      "Keep checkpoints and recompute the rest. With no options it uses the program's marked segments, or "
      "finds checkpoints itself.",
      Claim::SameResults,
      {{"checkpoints", Kind::List, "", "selectors of the values to keep, or auto"},
       {"segments", Kind::List, "", "scope globs, each call of which is a segment, or marked"},
       {"every", Kind::Count, "", "make a segment of every N layers"},
       {"layers", Kind::Text, "", "scope glob of the layers that every counts, if not the repeated block"},
       exclude_option(),
       {"no_recompute_segments", Kind::Counts, "", "positions, from 0, of segments to spare"},
       {"refined_ops_patterns", Kind::List, "",
        "PRE:MAIN:SUF[:NUM], op types joined by +; spare MAIN in the first NUM matches"},
       {"pattern_match",
        Kind::Choice,
        "sequence",
        "match neighbours in order, NUM per mesh, or def-use chains, NUM per segment",
        {"sequence", "chain"}},
       {"sr", Kind::Count, "0", "spare the first N chunks of each process mesh"},
       dropout_option(),
       fences_option()},
      run_recompute};
}

}  // namespace graphopt
