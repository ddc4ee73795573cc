// Parks forward values in pinned host memory until shortly before the backward pass reads them.

#include "analysis/memory.hpp"
#include "analysis/selector.hpp"
#include "remat/context.hpp"
#include "rewrite/synchronization.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace graphopt {
namespace {

using plan::Decision;
using plan::Step;

// Everything saved for the backward pass; after a recompute pass, that is the checkpoints. What the
// backward pass needs first would come straight back, so it stays.
plan::Decisions offload_saved_values(RematContext& context, std::int64_t min_bytes) {
  const plan::Problem& problem = context.problem();
  plan::Decisions decisions(problem.tensors.size(), Decision::Keep);
  for (ValueId id = 0; id < decisions.size(); ++id) {
    if (problem.tensors[id].saved && problem.tensors[id].bytes >= min_bytes)
      decisions[id] = Decision::Offload;
  }
  const plan::Schedule schedule = context.legalize(decisions);
  for (auto step = std::ranges::find(schedule, Step::Kind::Fetch, &Step::kind);
       step != schedule.end() && step->kind == Step::Kind::Fetch; ++step) {
    decisions[step->id] = Decision::Keep;
  }
  return decisions;
}

// Skips values that cannot be offloaded. Warns if a selector matches only such values.
plan::Decisions offload_selected_values(RematContext& context, const OffloadOptions& options) {
  const plan::Problem& problem = context.problem();
  plan::Decisions decisions(problem.tensors.size(), Decision::Keep);
  for (const std::string& selector : options.values) {
    std::string reason;
    bool found = false;
    for (const ValueId value : within("values", [&] {
                                 return select(context.program(), selector, problem.backward_begin);
                               }).values) {
      const ValueId owner = problem.owner(value);
      const plan::Tensor& tensor = problem.tensors[owner];
      if (tensor.resident) {
        reason = "the value is resident, or on the host already";
      } else if (!tensor.saved) {
        reason = "the backward pass does not need the value from the forward pass";
      } else if (tensor.pinned || !tensor.copyable) {
        reason =
            "the value is an output, is written later, is used inside a region, or is not a plain tensor";
      } else if (tensor.bytes < options.min_bytes) {
        reason = "the value is smaller than min_size";
      } else {
        decisions[owner] = Decision::Offload;
        found = true;
      }
    }
    if (!found) context.log().warnings.push_back(fmt::format("'{}' is not offloaded: {}", selector, reason));
  }
  return decisions;
}

}  // namespace

PassResult offload(const Program& program, const OffloadOptions& options, const PassSettings& settings) {
  RematContext context(program, options.remat, settings, true);
  if (!context.has_backward()) return context.unchanged_for_lack_of_backward();
  const plan::Problem& problem = context.problem();
  const bool is_selected = !options.values.empty();
  if (!is_selected) require_sizes(context.program());
  const plan::Decisions decisions = is_selected ? offload_selected_values(context, options)
                                                : offload_saved_values(context, options.min_bytes);
  const plan::Schedule schedule = plan::prefetch(problem, context.legalize(decisions), options.prefetch);

  std::int64_t bytes = 0;
  for (const Step step : schedule) {
    if (step.kind != Step::Kind::Offload) continue;
    bytes += problem.tensors[step.id].bytes;
    context.log().decisions.push_back(
        {context.program().label(step.id), "offloaded", format_bytes(problem.tensors[step.id].bytes)});
  }
  const std::size_t count = context.log().decisions.size();
  if (count == 0) {
    return context.unchanged(is_selected ? "none of the selected values can be offloaded"
                                         : "the backward pass waits for no value of min_size or more");
  }
  Program rewritten = context.apply(schedule);
  delay_waits(rewritten, settings.device);
  if (options.remat.is_default && measure_memory(rewritten).peak >= measure_memory(program).peak) {
    for (Remark& decision : context.log().decisions) decision.action = "kept";
    context.log().counts = {{"offloaded_values", 0}, {"offloaded_bytes", 0}};
    return context.unchanged_as_peak_stays(
        "offloading what the backward pass waits for does not lower the peak");
  }
  context.log().counts["offloaded_values"] = static_cast<std::int64_t>(count);
  context.log().counts["offloaded_bytes"] = bytes;
  context.log().notes.push_back(
      fmt::format("{} offloaded, {} in all", count_of(count, "value"), format_bytes(bytes)));
  if (options.remat.apply.host_to_host)
    context.log().notes.emplace_back(
        "with target=cpu the copies go from host to host: correct, but they save nothing");
  const auto rule = [&](ValueId value, plan::Decision decision) -> std::string {
    if (is_selected)
      return decision == plan::Decision::Offload
                 ? "the option values selects the value"
                 : "the option values does not select the value, or the value cannot be offloaded";
    if (decision == plan::Decision::Offload)
      return "the backward pass needs the value, which has at least min_size";
    return problem.tensors[value].bytes < options.min_bytes
               ? "the value is smaller than min_size"
               : "the backward pass needs the value first, or the value cannot be offloaded";
  };
  return context.finish(schedule, std::move(rewritten), rule);
}

}  // namespace graphopt
