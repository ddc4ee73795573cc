#include "formats/files.hpp"
#include "pipeline/pipeline.hpp"
#include "support/error.hpp"
#include "support/text.hpp"
#include "tools/graphopt/commands.hpp"

namespace graphopt::cli {

Status parse(const Arguments& arguments) {
  std::vector<ParsedPass> passes;
  std::string text;
  for (const Stage& stage : within("--passes", [&] { return parse_pipeline(arguments.passes); })) {
    const ParsedPass& pass = passes.emplace_back(ParsedPass{stage.pass->name, stage.options.parsed()});
    std::vector<std::string> options;
    for (const ParsedPass::Option& option : pass.options) options.push_back(option.text);
    text += line_of("{}{{{}}}", pass.name, join(options, " "));
  }
  write_file("-", arguments.json ? pipeline_json(passes) : text);
  return Status::Done;
}

}  // namespace graphopt::cli
