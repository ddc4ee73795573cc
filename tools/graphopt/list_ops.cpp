#include "formats/files.hpp"
#include "frameworks/framework.hpp"
#include "support/text.hpp"
#include "tools/graphopt/commands.hpp"

namespace graphopt::cli {

Status list_ops(const Arguments& arguments) {
  std::vector<std::string> names;
  for (const Dialect dialect : {Dialect::Aten, Dialect::Paddle})
    std::ranges::move(framework_of(Program{dialect}).ops.runnable(), std::back_inserter(names));
  write_file(
      "-", (arguments.json ? to_json(AttributeList(names.begin(), names.end())) : join(names, "\n")) + '\n');
  return Status::Done;
}

}  // namespace graphopt::cli
