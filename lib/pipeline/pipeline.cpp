#include "pipeline/pipeline.hpp"

#include <chrono>

#include "frameworks/framework.hpp"
#include "support/error.hpp"
#include "support/parallel.hpp"
#include "support/text.hpp"

namespace graphopt {
namespace {

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

Stats stats_to_report(const Program& program, const PassSettings& settings) {
  Stats stats = gather_stats(program, settings.device);
  if (settings.reports_peak_formulas) stats.peak_formulas = find_peak_formulas(program);
  return stats;
}

bool holds(Claim claim, const check::Proof& proof) {
  if (proof.dropped_asserts > 0 && claim != Claim::SameButForAsserts) return false;
  return proof.verdict == check::Verdict::Proved || (claim == Claim::SameUpToRounding && proof.is_equal()) ||
         (claim == Claim::SameGradients && proof.only_updates_differ);
}

}  // namespace

RewriteReport run_pipeline(Program& program, const std::vector<Stage>& stages, const PassSettings& settings,
                           std::optional<Companions>* companions) {
  RewriteReport report{.before = stats_to_report(program, settings)};
  report.after = report.before;
  for (const Stage& stage : stages) {
    const Pass* pass = stage.pass;
    const auto start = Clock::now();
    PassResult result = within(pass->name, [&] { return pass->run(program, stage.options, settings); });
    if (result.companions && &stage != &stages.back()) fail("{}: it must be the last pass", pass->name);
    const Claim claim = result.claim.value_or(pass->claim);
    PassReport& entry = report.passes.emplace_back(PassReport{.name = pass->name,
                                                              .builds_step = pass->builds_step,
                                                              .log = std::move(result.log),
                                                              .before = report.after,
                                                              .pass_seconds = seconds_since(start)});
    if (result.program) {
      entry.changed = true;
      const Program& after = result.whole ? *result.whole : *result.program;
      for_each_in_parallel(2, [&](std::size_t task) {
        if (task == 1) {
          report.after = stats_to_report(after, settings);
        } else if (settings.prove && claim != Claim::Nothing) {
          entry.proof = check::prove(result.baseline ? *result.baseline : program, after,
                                     claim == Claim::SameForward, true);
        }
      });
      entry.check_seconds = seconds_since(start) - entry.pass_seconds;
      if (entry.proof && !holds(claim, *entry.proof)) {
        report.failure = entry.proof;
        return report;
      }
      program = std::move(*result.program);
      report.order_advice = framework_of(program).order_advice();
    }
    if (companions != nullptr) *companions = std::move(result.companions);
    entry.after = report.after;
    if ((claim == Claim::SameResults || claim == Claim::SameUpToRounding) &&
        entry.after.memory.peak > entry.before.memory.peak)
      entry.log.warnings.push_back(fmt::format(
          "the peak rose by {}{}", format_bytes(entry.after.memory.peak - entry.before.memory.peak),
          entry.log.counts.contains("segments") ? "; without options the pass never raises it" : ""));
    settings.after_each_pass(report.passes.size(), pass->name, program);
  }
  return report;
}

}  // namespace graphopt
