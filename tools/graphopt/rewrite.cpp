#include <iostream>

#include <spdlog/spdlog.h>

#include "formats/files.hpp"
#include "formats/formats.hpp"
#include "ir/error.hpp"
#include "passes/pipeline.hpp"
#include "report/report.hpp"
#include "tools/graphopt/commands.hpp"

namespace graphopt::cli {

Status rewrite(const Arguments& arguments) {
  const std::vector<Stage> stages = within("--passes", [&] { return parse_pipeline(arguments.passes); });
  Program program = load(arguments, 0);
  const PipelineSettings settings{load_device(arguments, program), !arguments.no_verify,
                                  arguments.budget_share,
                                  [](const std::string& news) { spdlog::info("{}", news); }};
  const std::string in = display_name(arguments.files[0]);
  const std::string& out = arguments.files[1];
  const RewriteReport report = within(in, [&] { return run_pipeline(program, stages, settings); });
  for (const PassReport& pass : report.passes) {
    for (const std::string& warning : pass.log.warnings) spdlog::warn("{}: {}", pass.name, warning);
  }
  if (report.failure) {
    spdlog::error(
        "{}: {}: nothing was written, as the result failed its proof (A is the pass's input, B its output): "
        "{}",
        in, report.passes.back().name, report.failure->divergence);
    return report.failure->verdict == check::Verdict::Unknown ? Status::Undecided : Status::Different;
  }

  write_file(out, write_program(program));
  const std::string summary = arguments.json ? rewrite_json(report) : rewrite_text(report);
  if (out == "-") {
    std::cerr << summary;
  } else {
    write_file("-", summary);
  }
  return Status::Done;
}

}  // namespace graphopt::cli
