#include <spdlog/spdlog.h>

#include "formats/files.hpp"
#include "report/report.hpp"
#include "support/error.hpp"
#include "support/text.hpp"
#include "tools/graphopt/commands.hpp"

namespace graphopt::cli {

bool exceeds_limits(const Arguments& arguments, const Stats& stats, double plain_seconds) {
  if ((arguments.max_peak || arguments.max_overhead) && !stats.unbound.empty())
    fail("a limit needs the sizes of dynamic dimensions ({}); bind them as in --dim {}=32",
         join_some(stats.unbound), stats.unbound[0]);
  const bool is_too_large = arguments.max_peak && stats.memory.peak > *arguments.max_peak;
  const bool is_too_slow =
      arguments.max_overhead && stats.cost.seconds > plain_seconds * (1 + *arguments.max_overhead + 1e-9);
  if (is_too_large)
    spdlog::error("the peak of {} ({} bytes) exceeds --max-peak={}", format_bytes(stats.memory.peak),
                  stats.memory.peak, format_bytes(*arguments.max_peak));
  if (is_too_slow)
    spdlog::error("the added time of {:.2f}% exceeds --max-overhead={:g}%",
                  100 * (stats.cost.seconds / plain_seconds - 1), 100 * *arguments.max_overhead);
  return is_too_large || is_too_slow;
}

Status stats(const Arguments& arguments) {
  const Program program = load(arguments, 0);
  const Device device = load_device(arguments, program);
  const Stats figures = gather_stats(program, device);
  const Breakdown breakdown = break_down_peak(program, figures.memory, arguments.top);
  write_file("-", arguments.json ? stats_json(program, figures, breakdown)
                                 : stats_text(program, figures, breakdown));
  double plain_seconds = 0;
  for (const Op& op : program.ops)
    plain_seconds +=
        op.metadata.recomputed || op.facts.is_transfer() ? 0 : cost_of(program, op, device).seconds;
  return exceeds_limits(arguments, figures, plain_seconds) ? Status::Different : Status::Done;
}

}  // namespace graphopt::cli
