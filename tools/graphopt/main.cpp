#include <csignal>
#include <iostream>

#include <CLI/CLI.hpp>
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include "ir/error.hpp"
#include "ir/text.hpp"
#include "passes/options.hpp"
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
  add("--network-bandwidth", device.network_bytes_per_second, "Modelled bytes/s between ranks");
  app.add_option(
         "--network-latency", device.network_latency,
         fmt::format("Modelled seconds for a message between ranks (default {:g})", device.network_latency))
      ->check(CLI::NonNegativeNumber);
}

/// Those that `run` and `verify --run` share.
std::vector<CLI::Option*> add_execution_options(CLI::App& app, RunArguments& run) {
  const auto limit = [&](const std::string& size) {
    run.memory_limit = within("--memory-limit", [&] { return parse_bytes(size); });
  };
  return {
      app.add_option("--device", run.devices,
                     "auto (the default), cpu or cuda; for verify also one each, as cpu,cuda")
          ->delimiter(',')
          ->allow_extra_args(false)
          ->check(CLI::IsMember({"auto", "cpu", "cuda"}).description("")),
      app.add_option("--inputs", run.inputs,
                     "A safetensors file, or NAME=FILE.npy; repeat it, and later ones win")
          ->type_name("FILE")
          ->allow_extra_args(false),
      app.add_option("--seed", run.seed, "For made-up inputs and random ops (default 0)"),
      app.add_option("--steps", run.steps, "How many, each from the state that the last left (default 1)")
          ->check(CLI::PositiveNumber),
      app.add_option_function<std::string>("--memory-limit", limit, "Fail as a device of this size would")
          ->type_name("SIZE"),
      app.add_option_function<double>(
             "--tolerance", [&](double tolerance) { run.tolerance = tolerance; },
             "The relative error allowed (default 0, or 1e-4 across devices)")
          ->check(CLI::NonNegativeNumber),
      app.add_option("--timeout", run.timeout, "Under mpirun: seconds to wait for other ranks (default 300)")
          ->check(CLI::Range(0.001, 1e8).description("")),
      app.add_flag("--poison", run.poison, "Fill freed memory with NaNs")};
}

void add_run_options(CLI::App& app, RunArguments& run) {
  add_execution_options(app, run);
  app.add_option("--save", run.save,
                 "Write the outputs and state as safetensors, which --inputs resumes from")
      ->type_name("FILE");
  app.add_option("--expect", run.expect, "Compare the outputs and state with these tensors")
      ->type_name("FILE")
      ->allow_extra_args(false);
  app.add_option("--write-profile", run.write_profile, "Write measured op times, for --profile")
      ->type_name("FILE");
  app.add_option("--trace", run.trace, "Write the last step as a Chrome trace")->type_name("FILE");
}

void add_verify_options(CLI::App& app, Arguments& arguments) {
  CLI::Option* runs =
      app.add_flag("--run", arguments.run.is_asked, "Execute both and compare, in place of the proof");
  app.add_flag("--updates-may-differ", arguments.updates_may_differ,
               "Pass if outputs and gradients are the same, as after dgc")
      ->excludes(runs);
  for (CLI::Option* option : add_execution_options(app, arguments.run)) option->needs(runs);
}

Status status_for(Error::Cause cause) {
  if (cause == Error::Cause::BudgetNotMet) return Status::BudgetNotMet;
  return cause == Error::Cause::CannotRun ? Status::Undecided : Status::BadInput;
}

// Subcommands are told apart here, since CLI11 would also take a file named `stats` later on for one.
int dispatch(std::vector<std::string> words) {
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
  if (command.run == verify) add_verify_options(app, arguments);
  if (command.run == run) add_run_options(app, arguments.run);
  add_sizing_options(app, arguments);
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
  const bool executes = command.run == run || arguments.run.is_asked;
  return static_cast<int>(executes ? among_ranks(arguments, command.run) : command.run(arguments));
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
    return graphopt::cli::dispatch({argv + 1, argv + argc});
  } catch (const graphopt::Error& error) {
    std::cerr << "graphopt: error: " << error.what() << '\n';
    return static_cast<int>(graphopt::cli::status_for(error.cause()));
  } catch (const std::exception& error) {
    std::cerr << "graphopt: error: cannot go on: " << error.what() << '\n';
    return static_cast<int>(Status::Undecided);
  }
}
