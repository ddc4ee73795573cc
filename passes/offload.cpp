// Parks forward values in pinned host memory until shortly before the backward pass reads them.

#include "analysis/selector.hpp"
#include "passes/rescheduling.hpp"
#include "plan/transfers.hpp"
#include "rewrite/waits.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace graphopt {
namespace {

using plan::Decision;
using plan::Step;

// A view travels as the tensor that it looks into.
ValueId carrier_of(const plan::Problem& problem, ValueId id) {
  while (problem.tensors[id].is_view && !problem.tensors[id].copyable) id = problem.tensors[id].base;
  return id;
}

// Everything saved for the backward pass; after a recompute pass, that is the checkpoints. What the
// backward pass needs first would come straight back, so it stays.
plan::Decisions offload_saved_values(const plan::Problem& problem, std::int64_t least_bytes) {
  plan::Decisions decisions(problem.tensors.size(), Decision::Keep);
  for (ValueId id = 0; id < decisions.size(); ++id) {
    if (!problem.tensors[id].saved) continue;
    const ValueId carrier = carrier_of(problem, id);
    if (problem.tensors[carrier].bytes >= std::max<std::int64_t>(least_bytes, 1))
      decisions[carrier] = Decision::Offload;
  }
  const plan::Schedule schedule = plan::make_schedule(problem, decisions);
  for (auto step = std::ranges::find(schedule, Step::Kind::Fetch, &Step::kind);
       step != schedule.end() && step->kind == Step::Kind::Fetch; ++step) {
    decisions[step->id] = Decision::Keep;
  }
  return decisions;
}

// Wishing for a value that cannot go is harmless while its selector finds others that can.
plan::Decisions offload_selected_values(Rescheduling& job) {
  const plan::Problem& problem = job.problem();
  plan::Decisions decisions(problem.tensors.size(), Decision::Keep);
  std::vector<bool> is_saved(decisions.size());
  for (ValueId id = 0; id < decisions.size(); ++id) {
    if (problem.tensors[id].saved) is_saved[carrier_of(problem, id)] = true;
  }
  const std::int64_t least_bytes = job.options().given("min_size") ? job.options().bytes("min_size") : 0;
  for (const std::string& selector : job.options().list("values")) {
    std::string reason;
    bool found = false;
    for (const ValueId value :
         within("values", [&] { return select(job.program(), selector, problem.backward_begin); }).values) {
      const ValueId carrier = carrier_of(problem, value);
      const plan::Tensor& tensor = problem.tensors[carrier];
      if (tensor.resident) {
        reason = "it is resident, or on the host already";
      } else if (!is_saved[carrier]) {
        reason = "the backward pass does not read it from the forward pass";
      } else if (tensor.pinned || !tensor.copyable) {
        reason = "it is an output, is written later, is used inside a region, or is not a plain tensor";
      } else if (tensor.bytes < least_bytes) {
        reason = "it is smaller than min_size";
      } else {
        decisions[carrier] = Decision::Offload;
        found = true;
      }
    }
    if (!found) job.log().warnings.push_back(fmt::format("'{}' is not offloaded: {}", selector, reason));
  }
  return decisions;
}

PassResult run_offload(const PassInput& input) {
  Rescheduling job(input, false);
  if (!job.has_backward()) return std::move(job).unchanged_for_lack_of_backward();
  const plan::Problem& problem = job.problem();
  const bool is_selected = input.options.given("values");
  if (!is_selected) require_sizes(job.program());
  const plan::Decisions decisions = is_selected
                                        ? offload_selected_values(job)
                                        : offload_saved_values(problem, input.options.bytes("min_size"));
  const plan::Schedule schedule = plan::prefetch(problem, plan::make_schedule(problem, decisions),
                                                 static_cast<std::size_t>(input.options.count("prefetch")));

  std::int64_t bytes = 0;
  for (const Step step : schedule) {
    if (step.kind != Step::Kind::Offload) continue;
    bytes += problem.tensors[step.id].bytes;
    job.log().decisions.push_back(
        {job.program().label(step.id), "offloaded", format_bytes(problem.tensors[step.id].bytes)});
  }
  const std::size_t count = job.log().decisions.size();
  if (count == 0) {
    return std::move(job).unchanged(is_selected ? "none of the selected values can be offloaded"
                                                : "the backward pass waits for no value of min_size or more");
  }
  job.log().counts["offloaded_values"] = static_cast<std::int64_t>(count);
  job.log().counts["offloaded_bytes"] = bytes;
  job.log().notes.push_back(
      fmt::format("{} offloaded, {} in all", count_of(count, "value"), format_bytes(bytes)));
  const bool host_to_host = input.options.text("target") == "cpu";
  if (host_to_host)
    job.log().notes.emplace_back(
        "with target=cpu the copies go from host to host: correct, but they save nothing");
  job.rule = [&](ValueId value, plan::Decision decision) -> std::string {
    if (is_selected)
      return decision == plan::Decision::Offload
                 ? "the option values selects it"
                 : "the option values does not select it, or it cannot travel";
    if (decision == plan::Decision::Offload)
      return "the backward pass waits for it, and it is of min_size or more";
    return problem.tensors[value].bytes < input.options.bytes("min_size")
               ? "it is smaller than min_size"
               : "the backward pass needs it first, or it cannot travel";
  };
  Program rewritten = job.apply(schedule, host_to_host);
  delay_waits(rewritten, input.device);
  return std::move(job).finish(schedule, std::move(rewritten));
}

}  // namespace

Pass offload_pass() {
  using Kind = OptionSpec::Kind;
  return {
      "offload",
      "Copy values to pinned host memory after their producer, and back ahead of the backward pass. Put it "
      "after any recompute pass.",
      Claim::SameResults,
      {{"values", Kind::List, "",
        "selectors of the values to offload, if not all that the backward pass waits for"},
       {"prefetch", Kind::Count, "1",
        "fetch a value when the Nth offloaded value before it is needed; 0 fetches on demand"},
       {"min_size", Kind::Bytes, "4KiB", "leave smaller values on the device; with values, only if given"},
       target_option(),
       fences_option()},
      run_offload};
}

}  // namespace graphopt
