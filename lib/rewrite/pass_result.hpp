#pragma once

// What every pass's driver is given beside its options, and what it returns.

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "analysis/device.hpp"
#include "ir/manifest.hpp"
#include "ir/program.hpp"

namespace graphopt {

/// What a pass promises, and so what the proof after it has to show.
enum class Claim : std::uint8_t {
  SameResults,
  SameUpToRounding,
  SameButForAsserts,
  SameGradients,
  SameForward,
  Nothing
};

struct PassSettings {
  Device device;
  bool prove = true;
  double budget_share = 1;           ///< The part of a budget in bytes that is this program's.
  std::vector<std::string> explain;  ///< Selectors.
  std::function<void(const std::string&)> progress = [](const std::string&) {};

  /// Gets the pass's number from 1, its name and its result.
  std::function<void(std::size_t, const std::string&, const Program&)> after_each_pass =
      [](std::size_t, const std::string&, const Program&) {};

  /// Gets the plan with the lowest peak, and the budget that it misses, before `fit` fails.
  std::function<void(const Program&, std::int64_t)> before_missing_budget = [](const Program&, std::int64_t) {
  };

  bool reports_peak_formulas = false;
  std::optional<std::int64_t> peak_for_share;  ///< What a budget in percent is of, if not the input's peak.
};

/// What is written beside the result. An empty file name stands for one made from the result's.
struct Companions {
  Manifest manifest;
  std::optional<Program> backward;
  std::string backward_file;
  std::string manifest_file;
};

/// An optimization remark: what a pass did about one parameter, value or segment.
struct Remark {
  std::string subject;
  std::string action;
  std::string detail;
  std::string scope;  ///< Of a value that is explained, as are its bytes.
  std::int64_t bytes = 0;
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

/// A budget that a pass has met, and that the passes after it must keep.
struct MetBudget {
  std::int64_t peak = 0;
  bool counts_resident = false;  ///< State that is added later comes out of it.
};

struct PassResult {
  std::optional<Program> program;  ///< Nothing if the pass made no change; a note then says why.

  /// What the claim is about, if not the input: the pass first changed results in a way that the user asked
  /// for.
  std::optional<Program> baseline;

  /// What the claim and the figures are about, if the result is only a part of the step.
  std::optional<Program> whole;
  std::optional<Companions> companions;
  std::optional<Claim> claim;  ///< In place of the pass's own.

  std::optional<MetBudget> budget;
  PassLog log;
};

}  // namespace graphopt
