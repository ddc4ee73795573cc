#include "formats/files.hpp"
#include "report/report.hpp"
#include "tools/graphopt/commands.hpp"

namespace graphopt::cli {

Status stats(const Arguments& arguments) {
  const Program program = load(arguments, 0);
  const Stats figures = gather_stats(program, load_device(arguments, program));
  write_file("-", arguments.json ? stats_json(program, figures) : stats_text(program, figures));
  return Status::Done;
}

}  // namespace graphopt::cli
