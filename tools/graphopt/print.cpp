#include "formats/files.hpp"
#include "report/report.hpp"
#include "tools/graphopt/commands.hpp"

namespace graphopt::cli {

Status print(const Arguments& arguments) {
  const Program program = load(arguments, 0);
  write_file("-", arguments.json ? program_json(program) : program_text(program));
  return Status::Done;
}

}  // namespace graphopt::cli
