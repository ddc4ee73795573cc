#pragma once

// Everything that graphopt reports, for people and for scripts. Each text ends in a newline.

#include <string>

#include "report/pass_report.hpp"

namespace graphopt {

std::string stats_text(const Program& program, const Stats& stats);
std::string stats_json(const Program& program, const Stats& stats);

std::string proof_text(const check::Proof& proof);
std::string proof_json(const check::Proof& proof, bool accepted);

std::string rewrite_text(const RewriteReport& report);
std::string rewrite_json(const RewriteReport& report);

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
