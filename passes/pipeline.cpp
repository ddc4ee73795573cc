#include "passes/pipeline.hpp"

#include "frameworks/framework.hpp"
#include "ir/error.hpp"
#include "ir/parallel.hpp"
#include "ir/text.hpp"

namespace graphopt {
namespace {

bool holds(Claim claim, const check::Proof& proof) {
  return proof.verdict == check::Verdict::Proved ||
         (claim == Claim::SameGradients && proof.only_updates_differ);
}

}  // namespace

RewriteReport run_pipeline(Program& program, const std::vector<Stage>& stages,
                           const PipelineSettings& settings) {
  RewriteReport report{.before = gather_stats(program, settings.device)};
  report.after = report.before;
  for (const auto& [pass, options] : stages) {
    const PassInput input{program, options, settings.device, settings};
    PassResult result = within(pass->name, [&, run = pass->run] { return run(input); });
    PassReport& entry = report.passes.emplace_back(
        PassReport{.name = pass->name, .log = std::move(result.log), .before = report.after});
    if (result.program) {
      entry.changed = true;
      for_each_in_parallel(2, [&, claim = pass->claim](std::size_t task) {
        if (task == 1) {
          report.after = gather_stats(*result.program, settings.device);
        } else if (settings.prove && claim != Claim::Nothing) {
          entry.proof = check::prove(result.baseline ? *result.baseline : program, *result.program);
        }
      });
      if (entry.proof && !holds(pass->claim, *entry.proof)) {
        report.failure = entry.proof;
        return report;
      }
      program = std::move(*result.program);
      report.order_advice = framework_of(program).order_advice();
    }
    entry.after = report.after;
    if (pass->claim == Claim::SameResults && entry.after.memory.peak > entry.before.memory.peak) {
      entry.log.warnings.push_back(fmt::format(
          "the peak rose by {}", format_bytes(entry.after.memory.peak - entry.before.memory.peak)));
    }
  }
  return report;
}

}  // namespace graphopt
