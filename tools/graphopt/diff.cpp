#include <cstdlib>

#include <spdlog/spdlog.h>
#include <unistd.h>

#include "analysis/scopes.hpp"
#include "formats/files.hpp"
#include "report/diff_report.hpp"
#include "support/error.hpp"
#include "tools/graphopt/file_uses.hpp"
#include "tools/graphopt/running.hpp"

namespace graphopt::cli {
namespace {

bool uses_colour(const std::string& choice) {
  const char* refusal = std::getenv("NO_COLOR");
  const char* terminal = std::getenv("TERM");
  if (choice != "auto") return choice == "always";
  return isatty(STDOUT_FILENO) != 0 && (refusal == nullptr || *refusal == '\0') &&
         (terminal == nullptr || std::string_view(terminal) != "dumb");
}

/// It then judges memory, time and results, and not structure.
bool is_gate(const Arguments& arguments) {
  return arguments.max_peak || arguments.max_overhead || arguments.rounding_may_differ ||
         arguments.updates_may_differ || arguments.results_may_differ;
}

std::string describe_difference(const check::Proof& proof) {
  if (proof.is_equal()) return "the results are equal only up to rounding; --rounding-may-differ allows that";
  if (proof.only_updates_differ) return "the updates differ; --updates-may-differ allows that";
  return fmt::format("the results {}: {}; --results-may-differ allows that",
                     proof.verdict == check::Verdict::Unknown ? "may differ" : "differ", proof.divergence);
}

void keep_scope(diff::Diff& diff, const std::string& glob) {
  std::erase_if(diff.ops, [&](const diff::OpChange& change) { return !is_within(change.scope, glob); });
  if (diff.ops.empty()) fail("--scope: '{}' matches no scope; `graphopt print` lists them", glob);
  diff.others.clear();
}

}  // namespace

Status diff(const Arguments& arguments) {
  if (arguments.json && arguments.format != "text" && arguments.format != "json")
    fail("--json and --format={} conflict; give one of them", arguments.format);
  const std::vector<FileUse> uses = file_uses(arguments, false);
  check_file_uses(uses);
  const auto [a, b] = load_both(arguments);
  DiffReport report(a, b, {load_device(arguments, a), load_device(arguments, b)});
  report.budget = arguments.max_peak;
  report.failures = exceeded_limits(arguments, report.after, report.before.cost.seconds);
  const bool is_over = !report.failures.empty();
  const bool are_results_wrong = is_gate(arguments) && !is_accepted(arguments, report.diff.proof);
  if (are_results_wrong)
    spdlog::error("{}", report.failures.emplace_back(describe_difference(report.diff.proof)));
  if (!arguments.report.empty())
    write_file(
        arguments.report,
        report_html(report, display_name(arguments.files[0]) + " → " + display_name(arguments.files[1]), {}));
  if (!arguments.scope.empty()) keep_scope(report.diff, arguments.scope);
  const std::string format = arguments.json ? "json" : arguments.format;
  if (format == "text") print_report(uses, diff_text(report, uses_colour(arguments.colour)));
  if (format == "unified") print_report(uses, diff_unified(report, uses_colour(arguments.colour)));
  if (format == "markdown") print_report(uses, diff_markdown(report));
  if (format == "json") print_report(uses, diff_json(report));
  if (format == "dot") print_report(uses, diff_dot(report));
  if (!is_gate(arguments)) return report.diff.is_different() ? Status::Different : Status::Done;
  if (is_over) return Status::Different;
  return are_results_wrong ? status_of(report.diff.proof.verdict) : Status::Done;
}

}  // namespace graphopt::cli
