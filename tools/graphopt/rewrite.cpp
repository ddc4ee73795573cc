#include <filesystem>
#include <regex>

#include <spdlog/spdlog.h>

#include "analysis/selector.hpp"
#include "formats/files.hpp"
#include "formats/formats.hpp"
#include "pipeline/pipeline.hpp"
#include "report/report.hpp"
#include "support/error.hpp"
#include "support/text.hpp"
#include "tools/graphopt/file_uses.hpp"
#include "tools/graphopt/page.hpp"
#include "training/startup.hpp"

namespace graphopt::cli {

namespace {

constexpr const char* kDumpRole = "a file of --dump-dir";

Source text_of(const Program& program) {
  return [&](const Sink& sink) { write_program(program, sink); };
}

/// What `split` writes beside OUT, which joins `uses`.
std::vector<FileToWrite> companion_files(const Companions& companions, const std::string& out,
                                         std::vector<FileUse>& uses) {
  namespace fs = std::filesystem;
  const auto path_for = [&](const std::string& given, std::string_view role) {
    if (given.empty() && is_stream(out))
      fail("split: as OUT is no regular file, give the option {}=FILE", role);
    uses.push_back(
        {fmt::format("split's {} file", role),
         given.empty() ? fs::path(out).replace_extension(fmt::format("{}.json", role)).string() : given,
         true});
    return uses.back().path;
  };
  const std::string manifest = path_for(companions.manifest_file, "manifest");
  const std::string backward = companions.backward ? path_for(companions.backward_file, "backward") : "";
  check_file_uses(uses);
  const auto as_seen = [&](const std::string& path) {
    return path.empty() || path == "-"
               ? path
               : fs::absolute(path)
                     .lexically_normal()
                     .lexically_proximate(fs::absolute(manifest).lexically_normal().parent_path())
                     .string();
  };
  const std::string listing = write_manifest(companions.manifest, as_seen(out), as_seen(backward));
  std::vector<FileToWrite> files{{manifest, [listing](const Sink& sink) { sink(listing); }}};
  if (companions.backward) files.push_back({backward, text_of(*companions.backward)});
  return files;
}

std::string dump_path(const Arguments& arguments, std::size_t number, const std::string& name) {
  return fmt::format("{}/{:02}-{}.json", arguments.dump_folder, number, name);
}

std::vector<FileUse> checked_file_uses(const Arguments& arguments, const std::vector<Stage>& stages) {
  std::vector<FileUse> uses = file_uses(arguments, true);
  if (!arguments.dump_folder.empty()) {
    std::error_code ignored;  // the check says what is wrong
    std::filesystem::create_directories(arguments.dump_folder, ignored);
    for (std::size_t i = 0; i <= stages.size(); ++i)
      uses.push_back({kDumpRole, dump_path(arguments, i, i == 0 ? "input" : stages[i - 1].pass->name), true});
  }
  check_file_uses(uses);
  return uses;
}

/// Renames an earlier run's dumps, which would pass for this one's. The command's own files stay.
void set_old_dumps_aside(const std::string& folder, const std::vector<FileUse>& uses) {
  namespace fs = std::filesystem;
  std::string names = "input";
  for (const Pass& pass : all_passes()) names += '|' + pass.name;
  const std::regex dump_name(fmt::format(R"(\d\d+-({})\.json)", names));
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    const bool is_in_use = std::ranges::any_of(uses, [&](const FileUse& use) {
      return use.role != kDumpRole && fs::equivalent(use.path, entry.path(), ignored);
    });
    if (is_in_use || !entry.is_regular_file(ignored) ||
        !std::regex_match(entry.path().filename().string(), dump_name))
      continue;
    std::error_code error;
    fs::rename(entry.path(), fs::path(entry.path()) += ".old", error);
    if (error) fail("{}: cannot rename this old dump: {}", entry.path().string(), error.message());
  }
}

PassSettings settings_for(const Arguments& arguments, const Program& program,
                          const std::vector<FileUse>& uses) {
  PassSettings settings{load_device(arguments, program), !arguments.no_verify, arguments.budget_share,
                        arguments.explain, [](const std::string& news) { spdlog::info("{}", news); }};
  settings.reports_peak_formulas = arguments.peak_formulas;
  if (arguments.dump_folder.empty()) return settings;
  set_old_dumps_aside(arguments.dump_folder, uses);
  settings.after_each_pass = [&](std::size_t number, const std::string& name, const Program& result) {
    save_program(dump_path(arguments, number, name), result);
  };
  settings.after_each_pass(0, "input", program);
  return settings;
}

void log_passes(const Arguments& arguments, const RewriteReport& report) {
  for (const PassReport& pass : report.passes) {
    for (const std::string& warning : pass.log.warnings) spdlog::warn("{}: {}", pass.name, warning);
    if (arguments.timing)
      spdlog::info("{} took {}, and its proof and figures {}", pass.name, format_seconds(pass.pass_seconds),
                   format_seconds(pass.check_seconds));
  }
}

Status report_failed_proof(const Arguments& arguments, const std::string& pass, const check::Proof& proof) {
  const Error error =
      Error("nothing was written, as the result failed its proof (A is the pass's input, B its output): " +
            proof.divergence)
          .at(pass)
          .at(display_name(arguments.files[0]));
  const Status status = proof.verdict == check::Verdict::Unknown ? Status::Undecided : Status::Different;
  spdlog::error("{}", error.what());
  if (arguments.json) write_file("-", failure_json({static_cast<int>(status), error}));
  return status;
}

void note_unexplained(const Arguments& arguments, const RewriteReport& report, const Program& result) {
  const auto explains = [](const PassReport& pass) { return !pass.log.explanations.empty(); };
  if (arguments.explain.empty() || std::ranges::any_of(report.passes, explains)) return;
  for (const std::string& selector : arguments.explain)
    within("--explain", [&] { return select(result, selector, result.op_count()); });
  spdlog::warn("--explain: no pass planned memory for those values, so each lives until its last reader");
}

}  // namespace

Status rewrite(const Arguments& arguments) {
  const std::vector<Stage> stages = within("--passes", [&] { return parse_pipeline(arguments.passes); });
  std::vector<FileUse> uses = checked_file_uses(arguments, stages);
  Program program = load(arguments, 0);
  PassSettings settings = settings_for(arguments, program, uses);
  std::optional<Program> input;  // the page starts from the whole step, which a forward-only file is not
  std::optional<Outcome> nearest;
  if (!arguments.report.empty()) {
    input = program;
    settings.after_each_pass = [&input, dump = settings.after_each_pass](
                                   std::size_t number, const std::string& name, const Program& result) {
      if (find_pass(name).builds_step) input = result;
      dump(number, name, result);
    };
    settings.before_missing_budget = [&](const Program& plan, std::int64_t budget) {
      nearest = {plan, budget};
    };
  }
  const std::string in = display_name(arguments.files[0]);
  const std::string& out = arguments.files[1];
  std::optional<Companions> companions;
  RewriteReport report;
  try {
    report = within(in, [&] { return run_pipeline(program, stages, settings, &companions); });
  } catch (const Error& error) {
    if (!input || error.cause() != Error::Cause::BudgetNotMet) throw;
    Outcome outcome = nearest.value_or(Outcome{program});
    outcome.failures = {error.what()};
    settings.progress = [](const std::string&) {};  // the curve's search would repeat the last one's news
    write_page(arguments, *input, outcome, settings);
    throw;
  }
  log_passes(arguments, report);
  if (report.failure) return report_failed_proof(arguments, report.passes.back().name, *report.failure);
  note_unexplained(arguments, report, program);
  std::vector<FileToWrite> files;
  if (companions) files = companion_files(*companions, out, uses);
  const std::optional<Program> startup = is_stream(out) ? std::nullopt : startup_for_added_state(program);
  if (startup) {
    const std::string path = std::filesystem::path(out).replace_extension("new_state.json").string();
    uses.push_back({"the program for the new state", path, true});
    check_file_uses(uses);
    files.push_back({path, text_of(*startup)});
  }
  files.push_back({out, text_of(program)});
  const std::vector<std::string> failures =
      exceeded_limits(arguments, report.after, report.before.cost.seconds);
  if (input) {
    Outcome outcome = outcome_of(arguments, program, report);
    outcome.failures = failures;
    write_page(arguments, *input, outcome, settings);
  }

  std::optional<Failure> over;
  if (!failures.empty()) over = {static_cast<int>(Status::Different), Error(join(failures, "; "))};
  if (!over) write_files(files);
  if (!over && startup)
    spdlog::info("{} sets the new state to zero; without graphopt's bridge, run it once before the step",
                 uses.back().path);
  print_report(uses,
               arguments.json ? rewrite_json(report, over) : rewrite_text(report, !arguments.explains_all));
  return over ? Status::Different : Status::Done;
}

}  // namespace graphopt::cli
