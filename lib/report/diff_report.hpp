#pragma once

#include "check/diff.hpp"
#include "report/pass_report.hpp"

namespace graphopt {

struct DiffReport {
  const Program& a;
  const Program& b;
  check::Diff diff;
  Stats before;
  Stats after;
};

std::string diff_text(const DiffReport& report, bool in_colour);
std::string diff_unified(const DiffReport& report, bool in_colour);
std::string diff_markdown(const DiffReport& report);
std::string diff_json(const DiffReport& report);
std::string diff_dot(const DiffReport& report);

/// One page with no outside parts. `curve` may be empty.
std::string report_html(const DiffReport& report, const std::string& title,
                        const std::vector<CurvePoint>& curve);

}  // namespace graphopt
