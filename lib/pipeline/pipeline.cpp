#include "pipeline/pipeline.hpp"

#include <chrono>
#include <utility>

#include "frameworks/framework.hpp"
#include "rewrite/loop_operands.hpp"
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

class Runner {
 public:
  Runner(Program& program, const PassSettings& settings, std::optional<Companions>* companions)
      : program_(program),
        settings_(settings),
        companions_(companions),
        report_{.before = stats_to_report(program, settings)} {
    report_.after = report_.before;
  }

  RewriteReport run(const std::vector<Stage>& stages) && {
    for (const Stage& stage : stages) {
      if (stage.pass->is_last && &stage != &stages.back())
        fail("{}: this must be the last pass", stage.pass->name);
    }
    for (const Stage& stage : stages) {
      if (stage.pass->is_last) restore_budgets();
      if (!report_.failure) run_stage(stage, settings_);
    }
    if (stages.empty() || !stages.back().pass->is_last) restore_budgets();
    return std::move(report_);
  }

 private:
  struct Promise {
    const Stage* stage;
    MetBudget budget;
    std::size_t pass;  ///< Its place in the report.
  };

  /// Runs a pass again if later ones have broken its budget.
  void restore_budgets() {
    for (const auto& [stage, budget, pass] : std::exchange(promises_, {})) {
      if (report_.failure || (pass + 1 == report_.passes.size() && !has_added_copies_)) continue;
      const Memory& now = report_.after.memory;
      const std::int64_t added =
          budget.counts_resident ? now.resident() - report_.passes[pass].after.memory.resident() : 0;
      if (now.peak + added <= budget.peak && report_.after.unbounded.empty()) continue;
      const std::string reason =
          fmt::format("the passes after {} raised the peak to {}", stage->pass->name, format_bytes(now.peak));
      PassSettings settings = settings_;
      settings.peak_for_share = report_.passes[pass].before.memory.peak;
      within(reason, [&, again = stage] { run_stage(*again, settings); });
      std::vector<std::string>& notes = report_.passes.back().log.notes;
      notes.insert(notes.begin(), "it ran again, as " + reason);
    }
  }

  void run_stage(const Stage& stage, const PassSettings& settings) {
    const Pass* pass = stage.pass;
    const auto start = Clock::now();
    PassResult result = within(pass->name, [&] { return pass->run(program_, stage.options, settings); });
    const Claim claim = result.claim.value_or(pass->claim);
    if (result.budget) promises_.push_back({&stage, *result.budget, report_.passes.size()});
    PassReport& entry = report_.passes.emplace_back(PassReport{.name = pass->name,
                                                               .builds_step = pass->builds_step,
                                                               .log = std::move(result.log),
                                                               .before = report_.after,
                                                               .pass_seconds = seconds_since(start)});
    if (result.program) {
      entry.changed = true;
      has_added_copies_ = copy_loop_operands(*result.program);
      if (result.companions && result.companions->backward) copy_loop_operands(*result.companions->backward);
      const Program& after = result.whole ? *result.whole : *result.program;
      for_each_in_parallel(2, [&](std::size_t task) {
        if (task == 1) {
          report_.after = stats_to_report(after, settings);
        } else if (settings.prove && claim != Claim::Nothing) {
          entry.proof = check::prove(result.baseline ? *result.baseline : program_, after,
                                     claim == Claim::SameForward, true);
        }
      });
      entry.check_seconds = seconds_since(start) - entry.pass_seconds;
      if (entry.proof && !holds(claim, *entry.proof)) {
        report_.failure = entry.proof;
        return;
      }
      program_ = std::move(*result.program);
      report_.order_advice = framework_of(program_).order_advice();
    }
    if (companions_ != nullptr) *companions_ = std::move(result.companions);
    entry.after = report_.after;
    if ((claim == Claim::SameResults || claim == Claim::SameUpToRounding) &&
        entry.after.memory.peak > entry.before.memory.peak)
      entry.log.warnings.push_back(fmt::format(
          "the peak rose by {}{}", format_bytes(entry.after.memory.peak - entry.before.memory.peak),
          entry.log.counts.contains("segments") ? "; without options the pass never raises it" : ""));
    settings.after_each_pass(report_.passes.size(), pass->name, program_);
  }

  Program& program_;
  const PassSettings& settings_;
  std::optional<Companions>* companions_;
  RewriteReport report_;
  std::vector<Promise> promises_;
  bool has_added_copies_ = false;  ///< To the last pass's result.
};

}  // namespace

RewriteReport run_pipeline(Program& program, const std::vector<Stage>& stages, const PassSettings& settings,
                           std::optional<Companions>* companions) {
  return Runner(program, settings, companions).run(stages);
}

}  // namespace graphopt
