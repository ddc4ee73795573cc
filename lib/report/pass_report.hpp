#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "analysis/stats.hpp"
#include "check/proof.hpp"

namespace graphopt {

/// What a pass did about one parameter, value or segment.
struct Remark {
  std::string subject;
  std::string action;
  std::string detail;
};

/// A plan on the trade-off curve.
struct CurvePoint {
  std::int64_t peak = 0;
  double seconds = 0;
};

struct PassLog {
  std::vector<std::string> notes;
  std::vector<std::string> warnings;
  std::map<std::string, std::int64_t> counts;
  std::map<std::string, double> figures;
  std::vector<Remark> decisions;
  std::vector<Remark> explanations;  ///< Of the values that the user asked about.
  std::vector<CurvePoint> curve;
};

struct PassReport {
  std::string name;
  bool changed = false;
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
