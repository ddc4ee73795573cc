#include <filesystem>
#include <iostream>

#include <spdlog/spdlog.h>

#include "formats/files.hpp"
#include "formats/formats.hpp"
#include "formats/manifest.hpp"
#include "ir/error.hpp"
#include "passes/pipeline.hpp"
#include "report/report.hpp"
#include "tools/graphopt/commands.hpp"

namespace graphopt::cli {

namespace {

void write_companions(const Companions& companions, const std::string& out) {
  namespace fs = std::filesystem;
  const auto path_for = [&](const std::string& given, std::string_view role) {
    if (given.empty() && out == "-")
      fail("split: with OUT on standard output, give the option {}=FILE", role);
    return given.empty() ? fs::path(out).replace_extension(fmt::format("{}.json", role)).string() : given;
  };
  const std::string manifest = path_for(companions.manifest_file, "manifest");
  const std::string backward = companions.backward ? path_for(companions.backward_file, "backward") : "";
  if (manifest == out || backward == out || backward == manifest)
    fail("split: each of its files needs a name of its own");
  const auto as_seen = [&](const std::string& path) {
    return path.empty() || path == "-"
               ? path
               : fs::absolute(path)
                     .lexically_normal()
                     .lexically_proximate(fs::absolute(manifest).lexically_normal().parent_path())
                     .string();
  };
  if (companions.backward) write_file(backward, write_program(*companions.backward));
  write_file(manifest, write_manifest(companions.manifest, as_seen(out), as_seen(backward)));
}

}  // namespace

Status rewrite(const Arguments& arguments) {
  const std::vector<Stage> stages = within("--passes", [&] { return parse_pipeline(arguments.passes); });
  Program program = load(arguments, 0);
  const PipelineSettings settings{load_device(arguments, program), !arguments.no_verify,
                                  arguments.budget_share,
                                  [](const std::string& news) { spdlog::info("{}", news); }};
  const std::string in = display_name(arguments.files[0]);
  const std::string& out = arguments.files[1];
  std::optional<Companions> companions;
  const RewriteReport report =
      within(in, [&] { return run_pipeline(program, stages, settings, &companions); });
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

  if (companions) write_companions(*companions, out);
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
