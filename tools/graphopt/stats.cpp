#include <spdlog/spdlog.h>

#include "formats/files.hpp"
#include "report/report.hpp"
#include "support/error.hpp"
#include "support/text.hpp"
#include "tools/graphopt/commands.hpp"

namespace graphopt::cli {

std::vector<std::string> exceeded_limits(const Arguments& arguments, const Stats& stats,
                                         double plain_seconds) {
  if ((arguments.max_peak || arguments.max_overhead) && !stats.unbound.empty())
    fail("a limit needs the sizes of dynamic dimensions ({}); bind them as in --dim {}=32",
         join_some(stats.unbound), stats.unbound[0]);
  if ((arguments.max_peak || arguments.max_overhead) && !stats.unbounded.empty() &&
      stats.memory.peak <= arguments.max_peak.value_or(kMostBytes))
    cannot_run("the limit cannot be checked, as {}; give those results a fixed shape",
               describe_unbounded(stats.unbounded));
  const bool is_too_large = arguments.max_peak && stats.memory.peak > *arguments.max_peak;
  const bool is_too_slow =
      arguments.max_overhead && stats.cost.seconds > plain_seconds * (1 + *arguments.max_overhead + 1e-9);
  std::vector<std::string> failures;
  if (is_too_large)
    failures.push_back(
        fmt::format("the peak of {} ({} bytes) exceeds --max-peak={}; try the pass fit with that budget",
                    format_bytes(stats.memory.peak), stats.memory.peak, format_bytes(*arguments.max_peak)));
  if (is_too_slow)
    failures.push_back(
        fmt::format("the added time of {:.3g}% exceeds --max-overhead={:g}%; try a larger budget, or see "
                    "what fit{{curve tile}} can reach",
                    100 * (stats.cost.seconds / plain_seconds - 1), 100 * *arguments.max_overhead));
  for (const std::string& failure : failures) spdlog::error("{}", failure);
  return failures;
}

Status stats(const Arguments& arguments) {
  const Program program = load(arguments, 0);
  const Device device = load_device(arguments, program);
  const Stats figures = gather_stats(program, device);
  const Breakdown breakdown = break_down_peak(program, figures.memory, arguments.top);
  double plain_seconds = 0;
  for (const Op& op : program.ops)
    plain_seconds +=
        op.metadata.recomputed || op.facts.is_transfer() ? 0 : cost_of(program, op, device).seconds;
  const bool is_within = exceeded_limits(arguments, figures, plain_seconds).empty();
  write_file("-", arguments.json ? stats_json(program, figures, breakdown)
                                 : stats_text(program, figures, breakdown));
  return is_within ? Status::Done : Status::Different;
}

}  // namespace graphopt::cli
