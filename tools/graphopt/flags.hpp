#pragma once

// The flags, in the groups that commands share.

#include <CLI/CLI.hpp>

#include "tools/graphopt/commands.hpp"

namespace graphopt::cli {

void add_sizing_options(CLI::App& app, Arguments& arguments);
void add_device_options(CLI::App& app, Arguments& arguments);
void add_limit_options(CLI::App& app, Arguments& arguments);
void add_rewrite_options(CLI::App& app, Arguments& arguments);
void add_stats_options(CLI::App& app, Arguments& arguments);
void add_diff_options(CLI::App& app, Arguments& arguments);
void add_verify_options(CLI::App& app, Arguments& arguments);
void add_run_options(CLI::App& app, RunArguments& run);

}  // namespace graphopt::cli
