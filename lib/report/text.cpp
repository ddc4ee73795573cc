#include "support/text.hpp"

#include <set>

#include "report/report.hpp"
#include "report/run_report.hpp"

namespace graphopt {
namespace {

std::string change(double before, double after) {
  if (before <= 0) return "n/a";
  const double percent = 100 * (after / before - 1);
  return fmt::format("{:+.{}f}%", percent, std::abs(percent) < 99.95 ? 1 : 0);
}

std::string traffic(double bytes) { return format_bytes(static_cast<std::int64_t>(std::min(bytes, 9e18))); }

std::string size_lines(const Stats& stats) {
  std::vector<std::string> sizes;
  for (const auto& [name, size] : stats.dims) sizes.push_back(fmt::format("{}={}", name, size));
  std::string text = sizes.empty() ? "" : line_of("for the sizes  {}", join(sizes));
  if (!stats.hardware.empty()) text += line_of("for the GPU    {}", stats.hardware);
  if (!stats.unbounded.empty())
    text +=
        line_of("unbounded      {}, so these figures are lower bounds", describe_unbounded(stats.unbounded));
  if (stats.unbound.empty()) return text;
  return text + line_of("unbound        {}: these figures are lower bounds; bind as in --dim {}=32",
                        join_some(stats.unbound), stats.unbound[0]);
}

std::string resident_line(const Memory& memory) {
  return fmt::format("resident       {}: {} parameters, {} state, {} data\n", format_bytes(memory.resident()),
                     format_bytes(memory.parameters), format_bytes(memory.state), format_bytes(memory.data));
}

std::string host_lines(const Memory& memory) {
  if (memory.host_peak + memory.streamed() == 0) return "";
  std::string line = fmt::format("host memory    {}\n", format_bytes(memory.host_peak + memory.streamed()));
  if (memory.streamed() == 0) return line;
  return line + fmt::format("  streamed     {} parameters, {} gradients, {} state\n",
                            format_bytes(memory.streamed_parameters), format_bytes(memory.streamed_gradients),
                            format_bytes(memory.streamed_state));
}

std::string exchange_lines(const Traffic& traffic) {
  std::vector<std::string> stages;
  for (const std::int64_t bytes : traffic.stage_bytes) stages.push_back(format_bytes(bytes));
  std::string text =
      fmt::format("exchange       {} a rank a step if dense\n", format_bytes(traffic.dense_bytes));
  if (traffic.collectives > 0)
    text += fmt::format("  sent         {}, in {}\n", join(stages, " then "),
                        count_of(static_cast<std::size_t>(traffic.collectives), "collective"));
  if (traffic.selected_bytes == 0) return text;
  text +=
      fmt::format("  compressed   {} to {} with positions, {:.0f} times smaller; {} stays dense\n",
                  format_bytes(traffic.compressed_bytes), format_bytes(traffic.selected_bytes),
                  static_cast<double>(traffic.compressed_bytes) / static_cast<double>(traffic.selected_bytes),
                  format_bytes(traffic.skipped_bytes));
  text += fmt::format(
      "  added state  {}\n  break-even   {} ranks; from there on, gathering moves more bytes than a dense "
      "all-reduce\n",
      format_bytes(traffic.added_state_bytes), traffic.break_even_ranks);
  text += fmt::format("  whole model  {:.0f} times smaller\n", traffic.compression());
  if (traffic.break_even_bytes_per_second > 0)
    text += fmt::format("  pays below   {:.3g} Gbit/s\n", traffic.break_even_bytes_per_second * 8e-9);
  text += fmt::format("  {:>11}  {:>12} {:>12}\n", "ranks", "dense", "gathered");
  for (const auto [ranks, dense, gathered] : traffic.scaling)
    text += fmt::format("  {:>11}  {:>12} {:>12}\n", ranks, format_seconds(dense), format_seconds(gathered));
  return text;
}

std::string breakdown_lines(const Program& program, const Breakdown& breakdown) {
  std::string text = breakdown.largest.empty() ? "" : "\nalive at the peak, by scope\n";
  for (const auto& [name, instances, bytes, by_use] : breakdown.scopes) {
    std::vector<std::string> uses;
    for (std::size_t use = 0; use < by_use.size(); ++use) {
      const std::string_view kind = name_of(static_cast<MemoryUse>(use));
      if (by_use.at(use) > 0)
        uses.push_back(by_use.at(use) == bytes ? std::string(kind)
                                               : fmt::format("{} {}", format_bytes(by_use.at(use)), kind));
    }
    text += line_of("  {:>11}  {}{} ({})", format_bytes(bytes), name.empty() ? "(no scope)" : name,
                    instances > 1 ? fmt::format(" x{}", instances) : "", join(uses));
  }
  if (!breakdown.largest.empty()) text += "the largest values\n";
  for (const LiveRange& range : breakdown.largest) {
    text += line_of("  {:>11}  {}: {} from {}", format_bytes(range.bytes), program.label(range.value),
                    program.types.text(program.values[range.value].sized), program.place(range.defined_at));
  }
  return text;
}

std::string proved_line(const check::Proof& proof) {
  const bool rounds = proof.verdict == check::Verdict::Rounding;
  std::string line = fmt::format("{}: {} and ", rounds ? "equal up to rounding" : "proved",
                                 count_of(proof.outputs, "output"));
  line += proof.only_updates_differ ? count_of(proof.gradients, "gradient") + " are unchanged"
                                    : count_of(proof.states, "state tensor") + " are the same";
  if (rounds)
    line += fmt::format(" but for the order of sums, with {} in tiles", count_of(proof.tiled_ops, "op"));
  if (proof.dropped_asserts > 0 && !proof.only_updates_differ)
    line += fmt::format(", unless one of {} that B lacks would fail",
                        count_of(proof.dropped_asserts, "assertion"));
  std::vector<std::string> assumed = proof.assumed;
  std::ranges::copy(proof.assumes, std::back_inserter(assumed));
  return assumed.empty() ? line : line + ", assuming that " + join(assumed, " and that ");
}

// A skip needs its reason, and many parameters share one.
std::string skip_lines(const std::vector<Remark>& decisions) {
  std::map<std::string, std::vector<std::string>> by_reason;
  for (const Remark& decision : decisions) {
    if (decision.action == "skipped") by_reason[decision.detail].push_back(decision.subject);
  }
  std::string text;
  for (const auto& [reason, subjects] : by_reason)
    text += line_of("  skipped, as {}: {}", reason, join_some(subjects, 3));
  return text;
}

std::string decision_lines(const std::vector<Remark>& explanations) {
  constexpr std::size_t kMostDecisions = 8;
  const std::vector<ModuleDecision> decisions = decisions_by_module(explanations);
  std::string text = decisions.empty() ? "" : "  the largest decisions, by module\n";
  std::int64_t rest = 0;
  std::set<std::string_view> said;
  for (std::size_t i = 0; i < decisions.size(); ++i) {
    const auto& [scope, instances, values, bytes, largest] = decisions[i];
    if (i >= kMostDecisions) {
      rest += bytes;
      continue;
    }
    text += line_of("  {:>12} {:<10} {}{}, {}", format_bytes(bytes), largest->action,
                    scope.empty() ? "(no scope)" : scope, instances > 1 ? fmt::format(" x{}", instances) : "",
                    count_of(values, "value"));
    std::string_view detail = largest->detail;
    const std::size_t last_clause = detail.rfind("; ");  // many end with the same one about the whole plan
    if (last_clause != std::string_view::npos && !said.insert(detail.substr(last_clause)).second)
      detail = detail.substr(0, last_clause);
    text += line_of("{:26}{}{}", "", values > 1 ? "the largest: " : "", detail);
  }
  if (decisions.size() <= kMostDecisions) return text;
  return text + line_of("  {:>12} in {} more", format_bytes(rest), decisions.size() - kMostDecisions);
}

std::string pass_text(const PassReport& pass, bool lists_values) {
  std::string text =
      pass.changed ? fmt::format("{}: peak {}, time {}\n", pass.name, peak_change(pass.before, pass.after),
                                 time_change(pass.before, pass.after))
                   : fmt::format("{}: no change\n", pass.name);
  if (pass.builds_step)
    text = fmt::format("{}: peak {}, time {}\n", pass.name, format_bytes(pass.after.memory.peak),
                       format_seconds(pass.after.cost.seconds));
  for (const std::string& note : pass.log.notes) text += line_of("  {}", note);
  text += skip_lines(pass.log.decisions);
  if (pass.log.explanations.size() > 1 || !lists_values) text += decision_lines(pass.log.explanations);
  for (const Remark& each : pass.log.explanations) {
    if (lists_values)
      text += line_of("  {} is {}:", each.subject, each.action == "view" ? "a view" : each.action) +
              line_of("    {}", each.detail);
  }
  for (const auto [peak, seconds] : pass.log.curve) {
    text += fmt::format("  curve: {:>11} {:>7} {:>12} {:>8}\n", format_bytes(peak),
                        change(static_cast<double>(pass.before.memory.peak), static_cast<double>(peak)),
                        format_seconds(seconds), change(pass.before.cost.seconds, seconds));
  }
  if (!pass.proof) return pass.changed && !pass.builds_step ? text + "  not proved\n" : text;
  if (!pass.proof->only_updates_differ) return text + line_of("  {}", proved_line(*pass.proof));
  return text + line_of("  {}; the updates differ for {}", proved_line(*pass.proof),
                        join_some(pass.proof->different_states, 3));
}

std::string run_text(const RunReport& run) {
  const runtime::Footprint& memory = run.footprint;
  std::string text =
      fmt::format("device         {}\nsteps          {}, with a median time of {}\n", run.device,
                  run.step_seconds.size(), format_seconds(median(run.step_seconds)));
  text += fmt::format("arena          {} at its high-water mark; {} predicted\n", format_bytes(memory.arena),
                      format_bytes(run.predicted_peak));
  text += fmt::format("other memory   {} scratch, {} resident; {} in all\n", format_bytes(memory.scratch),
                      format_bytes(memory.resident), format_bytes(memory.on_device()));
  if (memory.host > 0) text += fmt::format("host memory    {}\n", format_bytes(memory.host));
  if (run.ranks > 1)
    text += fmt::format("ranks          {}; rank 0 sent {} in the first step and {} in the last\n", run.ranks,
                        format_bytes(run.step_bytes_sent.front()), format_bytes(run.step_bytes_sent.back()));
  if (run.made_up_inputs > 0) text += fmt::format("random inputs  {}\n", run.made_up_inputs);
  for (std::size_t i = 0; i < std::min<std::size_t>(run.scalars.size(), 4); ++i) {
    const auto& [name, values] = run.scalars[i];
    text += line_of("{:<14} {:.7g}{}", name, values.front(),
                    values.size() > 1 ? fmt::format(" -> {:.7g}", values.back()) : "");
  }
  return text;
}

std::string verdict_text(const RunVerdict& verdict) {
  const runtime::Comparison& comparison = verdict.comparison;
  if (verdict.verdict() == check::Verdict::Unknown)
    return line_of(
        "unknown: the results agree, but a comparison of NaNs proves nothing, and there are NaNs or only "
        "infinities in {}",
        join_some(comparison.not_finite));
  if (verdict.verdict() == check::Verdict::Proved) {
    return fmt::format("equal: {} {}\n", count_of(comparison.compared, "tensor"),
                       verdict.tolerance == 0 ? "bit for bit"
                                              : fmt::format("within {:g}; the largest error is {:.2g}",
                                                            verdict.tolerance, comparison.largest_error));
  }
  return line_of("different: {}", comparison.first_difference) +
         (verdict.first_value.empty() ? ""
                                      : line_of("the first value to differ is {}", verdict.first_value)) +
         line_of("{} of {} differ: {}", comparison.different.size(), count_of(comparison.compared, "tensor"),
                 join_some(comparison.different)) +
         (verdict.tolerance == 0
              ? "after tiling, or to allow for rounding, add --rounding-may-differ\n"
              : fmt::format("the tolerance is {:g}; --tolerance sets another\n", verdict.tolerance));
}

}  // namespace

std::string peak_change(const Stats& before, const Stats& after) {
  return fmt::format("{} -> {} ({})", format_bytes(before.memory.peak), format_bytes(after.memory.peak),
                     change(static_cast<double>(before.memory.peak), static_cast<double>(after.memory.peak)));
}

std::string time_change(const Stats& before, const Stats& after) {
  return fmt::format("{} -> {} ({})", format_seconds(before.cost.seconds), format_seconds(after.cost.seconds),
                     change(before.cost.seconds, after.cost.seconds));
}

std::string traffic_change(double before, double after) {
  return fmt::format("{} -> {}{}", traffic(before), traffic(after),
                     before > 0 ? " (" + change(before, after) + ")" : "");
}

std::string stats_text(const Program& program, const Stats& stats, const Breakdown& breakdown) {
  const Memory& memory = stats.memory;
  std::string text = fmt::format("format         {}, version {}\n", name_of(program.envelope.format),
                                 program.envelope.version);
  text += fmt::format("ops            {} ({} forward, {} backward, {} update)\n", stats.ops,
                      stats.in_phase[0], stats.in_phase[1], stats.in_phase[2]);
  text += line_of("peak memory    {}{}", format_bytes(memory.peak),
                  stats.peak_place.empty() ? "" : " at " + stats.peak_place);
  text += fmt::format("  activations  {}\n  recomputed   {}\n  gradients    {}\n  temporaries  {}\n",
                      format_bytes(memory.activations), format_bytes(memory.recomputed),
                      format_bytes(memory.gradients), format_bytes(memory.temporaries));
  if (memory.scratch > 0)
    text += fmt::format("    scratch    {} of those, inside the kernel\n", format_bytes(memory.scratch));
  if (stats.late_peak.value_or(0) > memory.peak)
    text += fmt::format("  on a CPU     up to {}, as Paddle frees late\n", format_bytes(*stats.late_peak));
  text += resident_line(memory);
  text += fmt::format("total          {}\n", format_bytes(memory.total()));
  text += host_lines(memory);
  text +=
      fmt::format("modelled time  {} ({:.3g} FLOPs)\n", format_seconds(stats.cost.seconds), stats.cost.flops);
  text += fmt::format("traffic        {} device memory, {} host link, {} collectives\n",
                      traffic(stats.cost.memory_bytes), traffic(stats.cost.link_bytes),
                      traffic(stats.cost.collective_bytes));
  if (stats.exchange) text += exchange_lines(*stats.exchange);
  if (stats.unapplied_segments > 0)
    text += line_of(
        "checkpoints    {} marked, but the program recomputes nothing; the pass recompute applies them",
        count_of(stats.unapplied_segments, "segment"));
  if (!stats.unknown_ops.empty()) text += line_of("unknown ops    {}", join_some(stats.unknown_ops));
  return text + size_lines(stats) + breakdown_lines(program, breakdown);
}

std::string proof_text(const check::Proof& proof) {
  if (proof.is_equal()) return line_of("{}", proved_line(proof));
  if (proof.only_updates_differ)
    return line_of("{}", proved_line(proof)) +
           line_of("the updates differ for {}", join_some(proof.different_states, 3));
  std::string text = line_of("{}: {}", name_of(proof.verdict), proof.divergence);
  if (!proof.different_outputs.empty())
    text += line_of("outputs affected: {}", join_some(proof.different_outputs));
  if (!proof.different_states.empty())
    text += line_of("state affected: {}", join_some(proof.different_states));
  return text;
}

std::string rewrite_text(const RewriteReport& report, bool lists_values) {
  std::string text;
  const Stats* before = &report.before;
  for (const PassReport& pass : report.passes) {
    text += pass_text(pass, lists_values);
    if (pass.builds_step) before = &pass.after;
  }
  text += fmt::format("peak memory    {}\nmodelled time  {}\n", peak_change(*before, report.after),
                      time_change(*before, report.after));
  const Memory& memory = report.after.memory;
  if (memory.streamed() > 0) text += resident_line(memory);
  text += host_lines(memory);
  if (memory.streamed() > 0)
    text += fmt::format("host link      {} a step\n", traffic(report.after.cost.link_bytes));
  if (!report.order_advice.empty()) text += fmt::format("order          {}\n", report.order_advice);
  return text + size_lines(report.after);
}

std::string passes_text(const std::vector<PassHelp>& passes) {
  std::string text;
  for (const PassHelp& pass : passes) {
    text += fmt::format("{}{}\n  {}\n", text.empty() ? "" : "\n", pass.name, pass.summary);
    for (const auto& [name, value, fallback, help] : pass.options) {
      text += fmt::format("    {:<32} {}{}\n", fmt::format("{}={}", name, value), help,
                          fallback.empty() ? "" : " (default " + fallback + ")");
    }
  }
  return text;
}

std::string runs_text(const std::vector<RunReport>& runs, const std::optional<RunVerdict>& verdict) {
  std::string text;
  for (std::size_t i = 0; i < runs.size(); ++i)
    text += (runs.size() == 1 ? "" : fmt::format("{}:\n", "AB"[i])) + run_text(runs[i]);
  return verdict ? text + verdict_text(*verdict) : text;
}

}  // namespace graphopt
