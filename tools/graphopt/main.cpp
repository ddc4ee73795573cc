#include <csignal>
#include <iostream>

#include <CLI/CLI.hpp>
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include "ir/error.hpp"
#include "ir/text.hpp"
#include "tools/graphopt/commands.hpp"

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
      {"verify", {"A", "B"}, "Prove that two programs give the same outputs and final state.", verify}};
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
         "\nExit status: 0 done or equal, 1 different, 2 bad usage or input, 3 budget not met, 4 cannot be "
         "decided.";
}

void add_sizing_options(CLI::App& app, Arguments& arguments) {
  app.add_option("--dim", arguments.dims,
                 "Bind dynamic dimensions: batch=32, x.1=128 (input x, axis 1) or n=8")
      ->type_name("NAME=SIZE")
      ->delimiter(',')
      ->allow_extra_args(false);
}

void add_device_options(CLI::App& app, Arguments& arguments) {
  Device& device = arguments.device;
  // CLI11 applies options in the order in which they are declared, so a rate overrides the preset.
  const auto choose = [&](const std::string& name) {
    device = within("--hardware", [&] { return device_named(name); });
  };
  app.add_option_function<std::string>("--hardware", choose, "Modelled rates of " + join(device_names()))
      ->type_name("NAME");
  app.add_option("--profile", arguments.profile, "Measured op times, which replace modelled ones")
      ->type_name("FILE");
  const auto add = [&](const char* name, double& rate, const std::string& help) {
    const auto check = [](const std::string& text) {
      return parse_real(text).value_or(0) >= 1 ? "" : "must be a number from 1 up";
    };
    app.add_option(name, rate, fmt::format("{} (default {:g})", help, rate))->check(check);
  };
  add("--flops", device.flops_per_second, "Modelled FLOP/s");
  add("--memory-bandwidth", device.bytes_per_second, "Modelled device memory bytes/s");
  add("--link-bandwidth", device.link_bytes_per_second, "Modelled bytes/s between device and host");
}

// Subcommands are told apart here, since CLI11 would also take a file named `stats` later on for one.
int run(std::vector<std::string> words) {
  const auto named =
      words.empty() ? commands().end() : std::ranges::find(commands(), words[0], &Command::name);
  const Command& command = named == commands().end() ? commands().front() : *named;
  if (!command.name.empty()) words.erase(words.begin());

  Arguments arguments{.files = std::vector<std::string>(command.files.size())};
  bool lists_passes = false;
  CLI::App app(command.summary, std::string(trim("graphopt " + command.name)));
  for (std::size_t i = 0; i < command.files.size(); ++i) {
    app.add_option(command.files[i], arguments.files[i],
                   "Paddle PIR JSON or graphopt JSON; - is a standard stream")
        ->type_name("FILE");
  }
  if (command.run == rewrite) {
    app.add_option("--passes", arguments.passes, "For example 'recompute{every=2},dgc{sparsity=0.75,0.999}'")
        ->type_name("PIPELINE");
    app.add_option("--budget-share", arguments.budget_share,
                   "The part of a budget in bytes that this program gets, if a step has several")
        ->check(CLI::Range(0.0, 1.0));
    app.add_flag("--no-verify", arguments.no_verify, "Skip the proof after each pass");
    app.add_flag("--list-passes", lists_passes, "Describe the passes and their options");
    app.set_version_flag("--version", "graphopt " GRAPHOPT_VERSION);
    app.footer(footer());
  }
  if (command.run == verify) {
    app.add_flag("--updates-may-differ", arguments.updates_may_differ,
                 "Pass if outputs and gradients are the same, as after dgc");
  } else {
    add_sizing_options(app, arguments);
  }
  if (command.run == rewrite || command.run == stats) add_device_options(app, arguments);
  app.add_flag("--json", arguments.json, "Report in JSON");

  try {
    std::erase(words, "--passes=");  // an empty pipeline; CLI11 would take the next word for its value
    std::reverse(words.begin(), words.end());  // as CLI11 wants them
    app.parse(words);
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() == 0) return app.exit(error);
    fail("{}; see {} --help", error.what(), app.get_name());
  }
  if (lists_passes) return static_cast<int>(list_passes(arguments));
  if (std::ranges::count(arguments.files, "") > 0)
    fail("expected {}; see {} --help", join(command.files, " and "), app.get_name());
  return static_cast<int>(command.run(arguments));
}

}  // namespace
}  // namespace graphopt::cli

int main(int argc, char** argv) {
  using graphopt::cli::Status;
  static_cast<void>(
      std::signal(SIGXFSZ, SIG_IGN));  // so that a write past a size limit fails and is cleaned up
  try {
    spdlog::set_default_logger(spdlog::stderr_logger_st("graphopt"));
    spdlog::set_pattern("%n: %l: %v");
    return graphopt::cli::run({argv + 1, argv + argc});
  } catch (const graphopt::Error& error) {
    std::cerr << "graphopt: error: " << error.what() << '\n';
    return static_cast<int>(error.cause() == graphopt::Error::Cause::BudgetNotMet ? Status::BudgetNotMet
                                                                                  : Status::BadInput);
  } catch (const std::exception& error) {
    std::cerr << "graphopt: error: cannot go on: " << error.what() << '\n';
    return static_cast<int>(Status::Undecided);
  }
}
