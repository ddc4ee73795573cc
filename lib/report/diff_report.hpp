#pragma once

#include "diff/diff.hpp"
#include "report/pass_report.hpp"

namespace graphopt {

struct DiffReport {
  DiffReport(const Program& first, const Program& second, std::array<Device, 2> modelled)
      : a(first), b(second), devices(std::move(modelled)) {}

  const Program& a;
  const Program& b;
  std::array<Device, 2> devices;
  diff::Diff diff = diff::diff(a, b);
  Stats before = gather_stats(a, devices[0]);
  Stats after = gather_stats(b, devices[1]);
  std::optional<std::int64_t> budget;  ///< For B's peak.
  std::vector<std::string> failures;   ///< The limits that B exceeds.
  std::vector<std::string> warnings;   ///< Of the passes that made B.

  /// Why the figures are only lower bounds, if they are.
  [[nodiscard]] std::vector<std::string> caveats() const;
};

/// The changes of one kind in scopes that differ only in their numbers.
struct ChangeGroup {
  diff::ChangeKind kind = diff::ChangeKind::Same;
  std::string scope;
  std::size_t instances = 0;  ///< Of that scope.
  std::size_t ops = 0;
  std::int64_t bytes = 0;  ///< Of their results.
  double seconds = 0;      ///< What they add to the step; negative if they save.
  std::vector<std::pair<std::string, std::size_t>> op_types;  ///< The commonest first.
  std::string detail;                                         ///< Of the first.
};

/// In the order of the model's modules. Scopes are cut to the greatest depth at which there are at most
/// `most_groups`.
std::vector<ChangeGroup> group_changes(const DiffReport& report, std::size_t most_groups);

std::string diff_text(const DiffReport& report, bool in_colour);
std::string diff_unified(const DiffReport& report, bool in_colour);
std::string diff_markdown(const DiffReport& report);
std::string diff_json(const DiffReport& report);
std::string diff_dot(const DiffReport& report);

/// One page with no outside parts. `curve` may be empty.
std::string report_html(const DiffReport& report, const std::string& title,
                        const std::vector<CurvePoint>& curve);

}  // namespace graphopt
