#pragma once

#include "check/proof.hpp"
#include "runtime/comparison.hpp"

namespace graphopt {

struct RunReport {
  std::string device;
  std::int64_t predicted_peak = 0;
  runtime::Footprint footprint;
  std::size_t made_up_inputs = 0;
  int ranks = 1;
  std::vector<double> step_seconds;
  std::vector<std::int64_t> step_bytes_sent;
  std::vector<std::pair<std::string, std::vector<double>>> scalars;  ///< Scalar outputs, by step.
};

/// What `verify --run` or `run --expect` found.
struct RunVerdict {
  runtime::Comparison comparison;
  double tolerance = 0;
  std::string first_value;  ///< The first value inside the step that differs, where that is known.

  [[nodiscard]] check::Verdict verdict() const {
    if (!comparison.different.empty()) return check::Verdict::Different;
    return comparison.not_finite.empty() ? check::Verdict::Proved : check::Verdict::Unknown;
  }
};

inline double median(std::vector<double> numbers) {
  std::ranges::sort(numbers);
  return numbers[(numbers.size() - 1) / 2];
}

/// There is one run, or those of A and B.
std::string runs_text(const std::vector<RunReport>& runs, const std::optional<RunVerdict>& verdict);
std::string runs_json(const std::vector<RunReport>& runs, const std::optional<RunVerdict>& verdict);

/// The median time of each kind of op, in the format that `--profile` reads.
std::string profile_json(const Program& program, const std::vector<runtime::OpTime>& times);

/// One step, for chrome://tracing and Perfetto.
std::string trace_json(const Program& program, const std::vector<runtime::OpTime>& times);

}  // namespace graphopt
