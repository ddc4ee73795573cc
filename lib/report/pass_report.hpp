#pragma once

#include <optional>
#include <string>
#include <vector>

#include "analysis/stats.hpp"
#include "check/proof.hpp"
#include "rewrite/pass_result.hpp"

namespace graphopt {

struct PassReport {
  std::string name;
  bool changed = false;
  bool builds_step = false;
  PassLog log;
  Stats before;
  Stats after;
  std::optional<check::Proof> proof;
  double pass_seconds = 0;  ///< By the clock, as is the next.
  double check_seconds = 0;
};

struct RewriteReport {
  Stats before;
  Stats after;
  std::vector<PassReport> passes;
  std::string order_advice;
  std::optional<check::Proof> failure;  ///< The last pass broke its claim, and the program must not be used.
};

}  // namespace graphopt
