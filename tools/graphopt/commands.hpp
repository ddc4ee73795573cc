#pragma once

#include <functional>
#include <string>
#include <vector>

#include "analysis/stats.hpp"
#include "check/proof.hpp"
#include "ir/program.hpp"
#include "runtime/ranks.hpp"

namespace graphopt::cli {

enum class Status : int { Done = 0, Different = 1, BadInput = 2, BudgetNotMet = 3, Undecided = 4 };

struct RunArguments {
  bool is_asked = false;  ///< For `verify`.
  std::vector<std::string> devices{"auto"};
  std::vector<std::string> inputs;
  std::vector<std::string> expect;
  std::uint64_t seed = 0;
  std::int64_t steps = 1;
  std::optional<std::int64_t> memory_limit;
  std::optional<double> tolerance;
  bool poison = false;
  std::string save;
  std::string write_profile;
  std::string trace;
  double timeout = 300;
  runtime::Ranks* ranks = nullptr;  ///< Under mpirun.
};

struct Arguments {
  RunArguments run;
  std::vector<std::string> files;
  std::string passes;
  std::vector<std::string> dims;
  std::optional<Device> hardware;
  std::vector<std::function<void(Device&)>> rates;  ///< Each applies one flag, over any preset.
  std::string profile;
  double budget_share = 1;
  std::optional<std::int64_t> max_peak;
  std::optional<double> max_overhead;
  std::vector<std::string> explain;
  std::string report;
  std::string dump_folder;
  std::string help_pass;
  std::string format = "text";
  std::string colour = "auto";
  std::string scope;
  std::size_t top = 8;
  bool explains_all = false;  ///< --explain has no selector.
  bool timing = false;
  bool lists_passes = false;
  bool lists_ops = false;
  bool only_parses = false;
  bool peak_formulas = false;
  bool completes = false;
  bool json = false;
  bool no_verify = false;
  bool updates_may_differ = false;
  bool rounding_may_differ = false;
  bool results_may_differ = false;
};

/// Reads and prepares the file at `position` in the arguments, with any profile. Errors name it.
Program load(const Arguments& arguments, std::size_t position);

std::pair<Program, Program> load_both(const Arguments& arguments);

/// A sentence for each of the user's limits that the peak, or the time beyond `plain_seconds`, exceeds. They
/// are logged too.
std::vector<std::string> exceeded_limits(const Arguments& arguments, const Stats& stats,
                                         double plain_seconds);

/// Whether the results are the same, or differ only in a way that a flag allows.
bool is_accepted(const Arguments& arguments, const check::Proof& proof);

/// The modelled device: by the flags, or else the card that `program` names.
Device load_device(const Arguments& arguments, const Program& program);

Status rewrite(const Arguments& arguments);
Status stats(const Arguments& arguments);
Status diff(const Arguments& arguments);
Status print(const Arguments& arguments);
Status verify(const Arguments& arguments);
Status verify_by_running(const Arguments& arguments, const Program& a, const Program& b);
Status run(const Arguments& arguments);

/// Runs `command` as one of the ranks that mpirun started, if it did.
Status among_ranks(Arguments arguments, Status (*command)(const Arguments&));
Status parse(const Arguments& arguments);
Status list_ops(const Arguments& arguments);
Status list_passes(const Arguments& arguments);

/// How messages call a file.
inline std::string display_name(const std::string& path) { return path == "-" ? "standard input" : path; }

}  // namespace graphopt::cli
