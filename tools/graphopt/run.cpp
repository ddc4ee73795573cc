#include <spdlog/spdlog.h>

#include "formats/files.hpp"
#include "support/error.hpp"
#include "support/text.hpp"
#include "tools/graphopt/file_uses.hpp"
#include "tools/graphopt/running.hpp"

namespace graphopt::cli {
namespace {

RunVerdict hold_to(const Tensors& expected, const runtime::NamedTensors& results, double tolerance) {
  for (const auto& entry : expected) {
    if (std::ranges::count(results, entry.first, &runtime::NamedTensors::value_type::first) == 0)
      fail("--expect: '{}' is no state of the program, nor '{}' and the name of an output", entry.first,
           runtime::kOutputPrefix);
  }
  if (expected.empty()) fail("--expect: the file holds no tensor");
  return {runtime::compare(results, expected, tolerance), tolerance};
}

}  // namespace

Status run(const Arguments& arguments) {
  const RunArguments& settings = arguments.run;
  if (settings.devices.size() > 1) fail("--device: run takes one");
  if (settings.tolerance && settings.expect.empty())
    fail("--tolerance: this flag is for comparing with --expect");
  check_file_uses(file_uses(arguments, false));
  const Program program = load(arguments, 0);
  Tensors inputs = read_inputs(arguments, {&program});
  const Tensors expected = read_tensor_files(settings.expect);
  Run execution(arguments, 0, program, compile(arguments, 0, program), inputs);
  inputs.clear();
  std::vector<std::vector<runtime::OpTime>> times;
  const RunReport report =
      execution.take_steps(settings.write_profile.empty() && settings.trace.empty() ? nullptr : &times);

  runtime::NamedTensors results = runtime::read_results(program, execution.machine());
  std::vector<std::string> spoilt;
  for (const auto& [name, tensor] : results) {
    if (runtime::has_nan(tensor)) spoilt.push_back(name);
  }
  if (!spoilt.empty()) spdlog::warn("there are NaNs in {}", join_some(spoilt));
  const auto verdict = settings.expect.empty()
                           ? std::nullopt
                           : std::optional(hold_to(expected, results, settings.tolerance.value_or(0)));
  if (!settings.save.empty())
    write_file(settings.save,
               write_safetensors({std::move_iterator(results.begin()), std::move_iterator(results.end())}));
  if (!settings.trace.empty()) write_file(settings.trace, trace_json(program, times.back()));
  if (!settings.write_profile.empty()) {
    std::vector<runtime::OpTime> all;
    for (const auto& step : times) all.insert(all.end(), step.begin(), step.end());
    write_file(settings.write_profile, profile_json(program, all));
  }
  print_runs(arguments, {report}, verdict);
  return verdict ? status_of(verdict->verdict()) : Status::Done;
}

}  // namespace graphopt::cli
