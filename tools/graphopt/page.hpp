#pragma once

#include "report/pass_report.hpp"
#include "tools/graphopt/commands.hpp"

namespace graphopt::cli {

/// What a pipeline made of a program, or the nearest that it came to a budget.
struct Outcome {
  Program program;
  std::optional<std::int64_t> budget;
  std::vector<std::string> failures;
  std::vector<CurvePoint> curve;  ///< If a pass has found it.
  std::vector<std::string> warnings;
};

Outcome outcome_of(const Arguments& arguments, const Program& program, const RewriteReport& report);

/// The page of `--report`.
void write_page(const Arguments& arguments, const Program& input, const Outcome& outcome,
                const PassSettings& settings);

}  // namespace graphopt::cli
