#include "tools/graphopt/flags.hpp"

#include "pipeline/options.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace graphopt::cli {
namespace {

// CLI11's own checks let NaN through, and its integers wrap round.
CLI::Validator number_from(double least, double most = 1e30) {
  return {[=](const std::string& text) {
            const std::optional<double> number = parse_real(text);
            return number && *number >= least && *number <= most
                       ? ""
                       : fmt::format("'{}' is not a number from {:g} to {:g}", text, least, most);
          },
          ""};
}

CLI::Validator whole_number_from(std::int64_t least) {
  return {[=](const std::string& text) {
            return parse_integer(text).value_or(least - 1) >= least
                       ? ""
                       : fmt::format("'{}' is not a whole number from {} to 2^63 - 1", text, least);
          },
          ""};
}

}  // namespace

void add_stats_options(CLI::App& app, Arguments& arguments) {
  app.add_option("--top", arguments.top, "How many scopes and values of the peak to list (default 8)")
      ->check(whole_number_from(0));
}

void add_sizing_options(CLI::App& app, Arguments& arguments) {
  app.add_option("--dim", arguments.dims,
                 "Bind dynamic dimensions: batch=32, x.1=128 (input x, axis 1) or n=8")
      ->type_name("NAME=SIZE")
      ->delimiter(',')
      ->allow_extra_args(false);
}

void add_device_options(CLI::App& app, Arguments& arguments) {
  const auto choose = [&](const std::string& name) {
    arguments.hardware = find_device(name);
    if (!arguments.hardware)
      fail("--hardware: '{}' is not one of {}; for another GPU, give --flops and --memory-bandwidth", name,
           join(device_names()));
  };
  app.add_option_function<std::string>("--hardware", choose, "Modelled rates of " + join(device_names()))
      ->type_name("NAME");
  app.add_option("--profile", arguments.profile, "Measured op times and scratch, which replace modelled ones")
      ->type_name("FILE");

  // CLI11 calls these in the order in which they are declared, so a precision's rate overrides --flops.
  const auto add = [&](const std::string& name, const std::string& help, double least,
                       const std::function<void(Device&, double)>& set) {
    const auto note = [&arguments, set](double rate) {
      arguments.rates.emplace_back([=](Device& device) { set(device, rate); });
    };
    app.add_option_function<double>(name, note, help)->check(number_from(least));
  };
  const auto add_rate = [&](const char* name, const char* help, double least, double Device::*member) {
    add(name, fmt::format("{} (default {:g})", help, Device().*member), least,
        [=](Device& device, double rate) { device.*member = rate; });
  };
  add("--flops", fmt::format("Modelled FLOP/s in every precision (default {:g})", Device().flops_per_second),
      1, [](Device& device, double rate) { device.flops_by_precision.fill(rate); });
  for (std::size_t i = 0; i < kPrecisionNames.size(); ++i) {
    add(fmt::format("--flops-{}", kPrecisionNames.at(i)),
        fmt::format("Modelled FLOP/s in {}", kPrecisionNames.at(i)), 1,
        [i](Device& device, double rate) { device.flops_by_precision.at(i) = rate; });
  }
  add_rate("--launch-seconds", "Modelled seconds added to each kernel", 0, &Device::launch_seconds);
  add_rate("--memory-bandwidth", "Modelled device memory bytes/s", 1, &Device::bytes_per_second);
  add_rate("--link-bandwidth", "Modelled bytes/s between device and host", 1, &Device::link_bytes_per_second);
  add_rate("--network-bandwidth", "Modelled bytes/s between ranks", 1, &Device::network_bytes_per_second);
  add_rate("--network-latency", "Modelled seconds for a message between ranks", 0, &Device::network_latency);
}

/// Those that `run` and `verify --run` share.
static std::vector<CLI::Option*> add_execution_options(CLI::App& app, RunArguments& run) {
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
      app.add_option("--seed", run.seed, "For made-up inputs and random ops (default 0)")
          ->check(whole_number_from(0)),
      app.add_option("--steps", run.steps, "How many, each from the state that the last left (default 1)")
          ->check(whole_number_from(1)),
      app.add_option_function<std::string>("--memory-limit", limit, "Fail as a device of this size would")
          ->type_name("SIZE"),
      app.add_option_function<double>(
             "--tolerance", [&](double tolerance) { run.tolerance = tolerance; },
             "The relative error allowed (default 0; across devices, or if rounding may differ, by the "
             "types)")
          ->check(number_from(0)),
      app.add_option("--timeout", run.timeout, "Under mpirun: seconds to wait for other ranks (default 300)")
          ->check(number_from(0.001, 1e8)),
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

static void add_result_options(CLI::App& app, Arguments& arguments) {
  app.add_flag("--updates-may-differ", arguments.updates_may_differ,
               "Pass if outputs and gradients are the same, as after dgc");
  app.add_flag("--rounding-may-differ", arguments.rounding_may_differ,
               "Pass if they are equal up to rounding, as after tiling");
}

void add_verify_options(CLI::App& app, Arguments& arguments) {
  CLI::Option* runs =
      app.add_flag("--run", arguments.run.is_asked, "Execute both and compare, in place of the proof");
  add_result_options(app, arguments);
  for (CLI::Option* option : add_execution_options(app, arguments.run)) option->needs(runs);
}

void add_limit_options(CLI::App& app, Arguments& arguments) {
  app.add_option_function<std::string>(
         "--max-peak",
         [&](const std::string& size) {
           arguments.max_peak = within("--max-peak", [&] { return parse_bytes(size); });
         },
         "Status 1 if the peak is higher")
      ->type_name("SIZE");
  app.add_option_function<std::string>(
         "--max-overhead",
         [&](const std::string& share) {
           arguments.max_overhead = within("--max-overhead", [&] { return parse_share(share); });
         },
         "Status 1 if more modelled time is added, such as 10%")
      ->type_name("SHARE");
}

void add_rewrite_options(CLI::App& app, Arguments& arguments) {
  app.add_option("--passes", arguments.passes, "For example 'recompute{every=2},dgc{sparsity=0.75,0.999}'")
      ->type_name("PIPELINE");
  app.add_option(
         "--explain", arguments.explain,
         "Say why these values are kept, recomputed or offloaded; without a selector, sum all up by module")
      ->type_name("SELECTOR")
      ->allow_extra_args(false);
  app.add_option("--budget-share", arguments.budget_share,
                 "The part of a budget in bytes that this program gets, if a step has several")
      ->check(number_from(0, 1));
  app.add_option("--dump-dir", arguments.dump_folder, "Write the program after each pass there")
      ->type_name("FOLDER");
  app.add_flag("--timing", arguments.timing, "Log how long each pass takes");
  app.add_flag("--no-verify", arguments.no_verify, "Skip the proof after each pass");
  app.add_flag("--peak-formulas", arguments.peak_formulas,
               "With --json: give the peaks as formulas of the dynamic dimensions");
  app.add_flag("--parse", arguments.only_parses, "Only parse the pipeline, and print its passes and options");
  app.add_flag("--list-passes", arguments.lists_passes, "Describe the passes and their options");
  app.add_flag("--list-ops", arguments.lists_ops, "List the ops that the runtime executes");
  app.add_option("--help-pass", arguments.help_pass, "Describe one pass")->type_name("NAME");
  app.add_flag("--completion", arguments.completes, "Print a completion script for bash");
  app.set_version_flag("--version", "graphopt " GRAPHOPT_VERSION);
}

void add_diff_options(CLI::App& app, Arguments& arguments) {
  app.add_option("--format", arguments.format, "The default is text")
      ->check(CLI::IsMember({"text", "unified", "json", "markdown", "dot"}));
  add_result_options(app, arguments);
  app.add_flag("--results-may-differ", arguments.results_may_differ,
               "Judge only the limits, as for a model that has changed");
  app.add_option("--scope", arguments.scope, "Only the ops in these modules")->type_name("GLOB");
  app.add_option("--color", arguments.colour, "The default is auto: on a terminal, unless NO_COLOR is set")
      ->check(CLI::IsMember({"auto", "always", "never"}));
}

}  // namespace graphopt::cli
