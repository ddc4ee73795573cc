#include <csignal>
#include <filesystem>
#include <iostream>

#include <CLI/CLI.hpp>
#include <malloc.h>
#include <spdlog/sinks/base_sink.h>
#include <spdlog/spdlog.h>

#include "formats/files.hpp"
#include "report/report.hpp"
#include "support/assert.hpp"
#include "support/error.hpp"
#include "support/text.hpp"
#include "tools/graphopt/commands.hpp"
#include "tools/graphopt/completion.hpp"
#include "tools/graphopt/flags.hpp"
#include "tools/graphopt/parent.hpp"

namespace graphopt::cli {
namespace {

struct Command {
  std::string name;  ///< Empty for rewriting.
  std::vector<std::string> files;
  std::string summary;
  Status (*run)(const Arguments&);
};

const std::vector<Command>& commands() {
  static const std::vector<Command> kCommands{
      {"", {"IN", "OUT"}, "Rewrite a training program to need less memory and communication.", rewrite},
      {"stats", {"IN"}, "Report peak memory, what it is made of, modelled time and traffic.", stats},
      {"print", {"IN"}, "List a program, one op a line.", print},
      {"diff", {"A", "B"}, "Show what changed from one program to another, by structure.", diff},
      {"verify", {"A", "B"}, "Prove that two programs give the same outputs and final state.", verify},
      {"run", {"IN"}, "Execute a program on the bundled runtime.", run}};
  return kCommands;
}

std::string footer() {
  std::string text = "Other commands, each with its own --help:\n";
  for (const Command& command : commands()) {
    if (!command.name.empty())
      text += fmt::format("  graphopt {:<12} {}\n", command.name + ' ' + join(command.files, " "),
                          command.summary);
  }
  return text +
         "\nExit status: 0 done or equal, 1 different or over a limit, 2 bad usage or input, 3 budget not "
         "met, 4 cannot be "
         "decided.";
}

Status status_for(Error::Cause cause) {
  if (cause == Error::Cause::BudgetNotMet) return Status::BudgetNotMet;
  return cause == Error::Cause::CannotRun ? Status::Undecided : Status::BadInput;
}

void add_options(CLI::App& app, const Command& command, Arguments& arguments) {
  arguments.files.resize(command.files.size());
  for (std::size_t i = 0; i < command.files.size(); ++i)
    app.add_option(command.files[i], arguments.files[i],
                   "Paddle PIR JSON or graphopt JSON; - is a standard stream")
        ->type_name("FILE");
  if (command.run == rewrite) add_rewrite_options(*app.footer(footer()), arguments);
  if (command.run == diff) add_diff_options(app, arguments);
  if (command.run == verify) add_verify_options(app, arguments);
  if (command.run == run) add_run_options(app, arguments.run);
  if (command.run == stats) add_stats_options(app, arguments);
  if (command.run == rewrite || command.run == diff)
    app.add_option("--report", arguments.report, "Write a self-contained HTML page")->type_name("FILE");
  add_sizing_options(app, arguments);
  if (command.run == rewrite || command.run == stats || command.run == diff) {
    add_limit_options(app, arguments);
    add_device_options(app, arguments);
  }
  app.add_flag("--json", arguments.json, "Report in JSON");
}

std::map<std::string, std::vector<std::string>> flags_by_command() {
  std::map<std::string, std::vector<std::string>> flags;
  for (const Command& command : commands()) {
    Arguments unused;
    CLI::App app;
    add_options(app, command, unused);
    for (const CLI::Option* option : app.get_options()) {
      for (const std::string& name : option->get_lnames()) flags[command.name].push_back("--" + name);
    }
  }
  return flags;
}

/// For a mistyped flag, or a mistyped command, which would otherwise be taken for a file.
void reject_near_misses(const std::vector<std::string>& words, const Command& command) {
  const std::map<std::string, std::vector<std::string>> flags = flags_by_command();
  for (const std::string& word : words) {
    if (word == "--") break;
    const std::string flag = word.substr(0, word.find('='));
    const std::vector<std::string>& known = flags.at(command.name);
    if (flag.starts_with("--") && std::ranges::count(known, flag) == 0 && !suggestion(flag, known).empty())
      fail("there is no flag {}{}", flag, suggestion(flag, known));
  }
  std::vector<std::string> names;
  for (const Command& each : commands()) names.push_back(each.name);
  std::error_code ignored;
  const auto first =
      std::ranges::find_if(words, [](const std::string& word) { return !word.starts_with("--"); });
  if (!command.name.empty() || first == words.end() || first->size() <= 2 ||
      std::filesystem::exists(*first, ignored))
    return;
  if (std::ranges::count(names, *first) > 0)
    fail("the command '{}' must come first, before its flags", *first);
  if (first == words.begin() && !suggestion(*first, names).empty())
    fail("'{}' is neither a command nor a file{}", *first, suggestion(*first, names));
}

// Subcommands are told apart here, since CLI11 would also take a file named `stats` later on for one.
int dispatch(std::vector<std::string> words, bool explains_all = false) {
  const auto named =
      words.empty() ? commands().end() : std::ranges::find(commands(), words[0], &Command::name);
  const Command& command = named == commands().end() ? commands().front() : *named;
  if (!command.name.empty()) words.erase(words.begin());
  reject_near_misses(words, command);

  // Without a selector, --explain is last, or before a flag, or else takes a file for one.
  std::vector<std::string> completed = words;
  const auto explain = std::ranges::find(completed, "--explain");
  const bool may_be_bare = command.name.empty() && explain != completed.end();
  if (may_be_bare) *explain += "=op:*";
  if (may_be_bare && (explain + 1 == completed.end() || explain[1].starts_with("--")))
    return dispatch(completed, true);

  Arguments arguments;
  arguments.explains_all = explains_all;
  CLI::App app(command.summary, std::string(trim("graphopt " + command.name)));
  add_options(app, command, arguments);
  try {
    std::erase(words, "--passes=");  // an empty pipeline; CLI11 would take the next word for its value
    std::reverse(words.begin(), words.end());  // as CLI11 wants them
    app.parse(words);
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() == 0) return app.exit(error);
    const bool is_cut = std::ranges::count(arguments.passes, '{') > std::ranges::count(arguments.passes, '}');
    if (is_cut)
      fail("--passes: '{}' lacks a '}}'; put quotes around a pipeline that has spaces", arguments.passes);
    fail("{}; see {} --help", error.what(), app.get_name());
  }
  if (arguments.completes) {
    write_file("-", completion_script(flags_by_command()));
    return 0;
  }
  if (arguments.only_parses) return static_cast<int>(parse(arguments));
  if (arguments.lists_ops) return static_cast<int>(list_ops(arguments));
  if (arguments.lists_passes || !arguments.help_pass.empty()) return static_cast<int>(list_passes(arguments));
  if (may_be_bare && std::ranges::count(arguments.files, "") == 1) return dispatch(completed, true);
  if (std::ranges::count(arguments.files, "") > 0)
    fail("expected {}; see {} --help", join(command.files, " and "), app.get_name());
  const bool executes = command.run == run || arguments.run.is_asked;
  return static_cast<int>(executes ? among_ranks(arguments, command.run) : command.run(arguments));
}

/// The words are searched, and not parsed, since that may be what failed.
int report_failure(const std::vector<std::string>& words, const Error& error,
                   std::string_view prefix = "graphopt: error:") {
  std::cerr << line_of("{} {}", prefix, error.what());
  for (const std::string& item : error.items()) std::cerr << line_of("  {}", item);
  const auto status = static_cast<int>(status_for(error.cause()));
  const auto end = std::ranges::find(words, "--");
  if (std::find(words.begin(), end, "--json") != end) std::cout << failure_json({status, error});
  return status;
}

/// Messages quote names from files.
class PrintableSink final : public spdlog::sinks::base_sink<std::mutex> {
  void sink_it_(const spdlog::details::log_msg& message) override {
    const spdlog::string_view_t level = spdlog::level::to_string_view(message.level);
    std::cerr << line_of("graphopt: {}: {}", std::string_view(level.data(), level.size()),
                         std::string_view(message.payload.data(), message.payload.size()));
  }
  void flush_() override {}
};

}  // namespace
}  // namespace graphopt::cli

int main(int argc, char** argv) {
  using graphopt::Error;
  using graphopt::cli::report_failure;
#ifdef M_MXFAST
  // A program is millions of small blocks that are freed together, which glibc's fast bins make slow.
  mallopt(M_MXFAST, 0);
  mallopt(M_TOP_PAD, 16 << 20);
#endif
  // So that a write past a size limit, or into a closed pipe, fails and is reported.
  for (const int signal : {SIGXFSZ, SIGPIPE}) static_cast<void>(std::signal(signal, SIG_IGN));
  const std::vector<std::string> words(argv + 1, argv + argc);
  try {
    graphopt::cli::end_with_parent();
    spdlog::set_default_logger(
        std::make_shared<spdlog::logger>("graphopt", std::make_shared<graphopt::cli::PrintableSink>()));
    return graphopt::cli::dispatch(words);
  } catch (const Error& error) {
    return report_failure(words, error);
  } catch (const graphopt::InternalError& error) {
    const std::string message =
        fmt::format("{}; this is a bug in graphopt, and nothing is wrong with the input", error.what());
    return report_failure(words, Error(message, Error::Cause::CannotRun), "graphopt:");
  } catch (const std::bad_alloc&) {
    return report_failure(
        words, Error("this machine, or this process's limit, has too little memory for the program",
                     Error::Cause::CannotRun));
  } catch (const std::exception& error) {
    return report_failure(words,
                          Error(fmt::format("cannot go on: {}", error.what()), Error::Cause::CannotRun));
  }
}
