#pragma once

// Everything that graphopt reports, for people and for scripts. Each text ends in a newline.

#include <string>

#include "analysis/stats.hpp"
#include "report/pass_report.hpp"
#include "support/error.hpp"

namespace graphopt {

std::string stats_text(const Program& program, const Stats& stats, const Breakdown& breakdown);
std::string stats_json(const Program& program, const Stats& stats, const Breakdown& breakdown = {});

/// `8 MiB -> 2 MiB (-75.0%)` and the like.
std::string peak_change(const Stats& before, const Stats& after);
std::string time_change(const Stats& before, const Stats& after);
std::string traffic_change(double before, double after);

std::string proof_text(const check::Proof& proof);
std::string proof_json(const check::Proof& proof, bool accepted);

/// Why a command ends with a status other than 0.
struct Failure {
  int status = 0;
  Error error;
};

std::string failure_json(const Failure& failure);

/// The values of one fate, in scopes that differ only in their numbers.
struct ModuleDecision {
  std::string scope;
  std::size_t instances = 0;
  std::size_t values = 0;
  std::int64_t bytes = 0;
  const Remark* largest = nullptr;  ///< It has their fate, and a reason for it.
};

/// The largest first. It leaves out values that cost nothing after the forward pass.
std::vector<ModuleDecision> decisions_by_module(const std::vector<Remark>& explanations);

/// Explanations are summed up by module, and then listed if it `lists_values`.
std::string rewrite_text(const RewriteReport& report, bool lists_values = true);
std::string rewrite_json(const RewriteReport& report, const std::optional<Failure>& failure = std::nullopt);

std::string op_line(const Program& program, const Op& op);

/// One op a line, under a heading for each phase.
std::string program_text(const Program& program);
std::string program_json(const Program& program);

struct PassHelp {
  struct Option {
    std::string name;
    std::string value;
    std::string fallback;
    std::string help;
  };
  std::string name;
  std::string summary;
  std::vector<Option> options;
};

std::string passes_text(const std::vector<PassHelp>& passes);
std::string passes_json(const std::vector<PassHelp>& passes);

}  // namespace graphopt
