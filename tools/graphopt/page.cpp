#include "tools/graphopt/page.hpp"

#include <fmt/format.h>

#include "analysis/phases.hpp"
#include "formats/files.hpp"
#include "pipeline/pipeline.hpp"
#include "report/diff_report.hpp"

namespace graphopt::cli {
namespace {

std::vector<CurvePoint> find_curve(Program input, const PassSettings& settings) {
  if (!input.unbound.empty() || !infer_phases(input).has_backward()) return {};
  return run_pipeline(input, parse_pipeline("fit{curve}"),
                      {.device = settings.device, .progress = settings.progress})
      .passes[0]
      .log.curve;
}

}  // namespace

Outcome outcome_of(const Arguments& arguments, const Program& program, const RewriteReport& report) {
  Outcome outcome{program, arguments.max_peak};
  for (const PassReport& pass : report.passes) {
    for (const std::string& warning : pass.log.warnings)
      outcome.warnings.push_back(pass.name + ": " + warning);
    if (outcome.curve.empty()) outcome.curve = pass.log.curve;
    if (const auto budget = pass.log.counts.find("budget_bytes"); budget != pass.log.counts.end())
      outcome.budget = std::min(budget->second, arguments.max_peak.value_or(budget->second));
  }
  return outcome;
}

void write_page(const Arguments& arguments, const Program& input, const Outcome& outcome,
                const PassSettings& settings) {
  DiffReport report(input, outcome.program, {settings.device, settings.device});
  report.budget = outcome.budget;
  report.failures = outcome.failures;
  report.warnings = outcome.warnings;
  write_file(arguments.report,
             report_html(report, fmt::format("{}: {}", display_name(arguments.files[0]), arguments.passes),
                         outcome.curve.empty() ? find_curve(input, settings) : outcome.curve));
}

}  // namespace graphopt::cli
