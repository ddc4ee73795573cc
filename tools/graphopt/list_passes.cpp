#include "formats/files.hpp"
#include "pipeline/pipeline.hpp"
#include "report/report.hpp"
#include "tools/graphopt/commands.hpp"

namespace graphopt::cli {

Status list_passes(const Arguments& arguments) {
  std::vector<PassHelp> passes;
  for (const Pass& pass :
       arguments.help_pass.empty() ? all_passes() : std::vector{find_pass(arguments.help_pass)}) {
    PassHelp& help = passes.emplace_back(PassHelp{pass.name, pass.summary});
    for (const OptionSpec& option : pass.options)
      help.options.push_back({option.name, value_hint(option), option.fallback, option.help});
  }
  write_file("-", arguments.json ? passes_json(passes) : passes_text(passes));
  return Status::Done;
}

}  // namespace graphopt::cli
