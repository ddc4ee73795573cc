#include "tools/graphopt/running.hpp"

#include <chrono>
#include <filesystem>
#include <set>
#include <utility>

#include <spdlog/spdlog.h>

#include "analysis/memory.hpp"
#include "analysis/traffic.hpp"
#include "formats/files.hpp"
#include "formats/formats.hpp"
#include "kernels/bodies.hpp"
#include "support/error.hpp"
#include "support/text.hpp"
#include "tools/graphopt/file_uses.hpp"

namespace graphopt::cli {
namespace {

int rank_of(const Arguments& arguments) {
  return arguments.run.ranks == nullptr ? 0 : arguments.run.ranks->rank();
}
int rank_count(const Arguments& arguments) {
  return arguments.run.ranks == nullptr ? 1 : arguments.run.ranks->size();
}

// Ranks that start apart would stay apart, and ranks at different stages of a ramp would send different
// sizes.
void require_same_start(runtime::Ranks& ranks, const Program& program, const runtime::Executor& machine) {
  const std::hash<std::string> hash;
  runtime::require_agreement(ranks, "the kind of device", hash(machine.device().substr(0, 3)));
  std::uint64_t parameters = 0;
  std::uint64_t counter = 0;
  const auto add = [&](std::uint64_t& sum, ValueId value) {
    if (const kernels::View& view = machine.executable().values[value])
      sum = kernels::scramble(sum) + hash(machine.read(view).bytes);
  };
  for (const Op& op : program.ops) {
    if (op.facts.update) add(parameters, op.operands[op.facts.update->parameter]);
  }
  for (const ValueId input : program.inputs) {
    if (program.values[input].name == kDgcCounter) add(counter, input);
  }
  runtime::require_agreement(ranks, "the number of steps taken so far", counter);
  runtime::require_agreement(ranks, "the parameters to start from", parameters);
}

std::unique_ptr<runtime::Backend> open_device(const Arguments& arguments, std::size_t position) {
  const std::string& name = arguments.run.devices.at(std::min(position, arguments.run.devices.size() - 1));
  std::string reason;
  auto backend = runtime::open_backend(name, reason);
  if (name == "auto" && position == 0)
    spdlog::info("running on {}{}", backend->description(), reason.empty() ? "" : ", as " + reason);
  return backend;
}

}  // namespace

runtime::Executable compile(const Arguments& arguments, std::size_t position, const Program& program) {
  if (runtime::Ranks* ranks = arguments.run.ranks) {
    runtime::require_agreement(*ranks, "the program", std::hash<std::string>()(write_program(program)));
    runtime::require_agreement(*ranks, "--steps", static_cast<std::uint64_t>(arguments.run.steps));
  }
  return within(display_name(arguments.files[position]),
                [&] { return runtime::compile(program, rank_count(arguments)); });
}

Run::Run(const Arguments& arguments, std::size_t position, const Program& program,
         runtime::Executable executable, Tensors& inputs)
    : arguments_(arguments),
      program_(program),
      name_(display_name(arguments.files[position])),
      machine_(within(name_, [&] {
        return runtime::Executor(program, std::move(executable), open_device(arguments, position),
                                 arguments.run.memory_limit);
      })) {
  const std::vector<std::string> made_up =
      runtime::make_up_inputs(program, machine_.executable(), arguments.run.seed, inputs, rank_of(arguments));
  if (!arguments.run.inputs.empty() && !made_up.empty())
    spdlog::warn("no file gives these inputs, so they are made up: {}", join_some(made_up));
  made_up_ = made_up.size();
  within(name_, [&] { runtime::load_inputs(program, inputs, machine_); });
  if (rank_count(arguments) == 1) return;
  require_same_start(*arguments.run.ranks, program, machine_);
  machine_.connect(*arguments.run.ranks);
}

RunReport Run::take_steps(std::vector<std::vector<runtime::OpTime>>* times) {
  using Clock = std::chrono::steady_clock;
  RunReport report{machine_.device(), peak_without_scratch(program_), machine_.footprint(), made_up_,
                   rank_count(arguments_)};
  std::vector<kernels::View> scalars;
  for (const Output& output : program_.outputs) {
    const kernels::View& view = machine_.executable().values[output.value];
    if (!view || view.elements() != 1) continue;
    scalars.push_back(view);
    report.scalars.push_back({output.name, {}});
  }
  auto last_news = Clock::now();
  for (std::int64_t step = 1; step <= arguments_.run.steps; ++step) {
    const bool is_timed = times != nullptr && (step > 1 || arguments_.run.steps == 1);
    const auto start = Clock::now();
    within(fmt::format("{}: step {}", name_, step), [&] {
      report.step_bytes_sent.push_back(
          machine_.step({arguments_.run.poison, is_timed ? &times->emplace_back() : nullptr}));
    });
    report.step_seconds.push_back(std::chrono::duration<double>(Clock::now() - start).count());
    for (std::size_t i = 0; i < scalars.size(); ++i)
      report.scalars[i].second.push_back(
          kernels::load<double>(runtime::view_of(machine_.read(scalars[i])), 0));
    if (Clock::now() - last_news < std::chrono::seconds(2)) continue;
    last_news = Clock::now();
    spdlog::info("{}: step {} of {}{}", name_, step, arguments_.run.steps,
                 scalars.empty()
                     ? ""
                     : fmt::format(": {} {:.7g}", report.scalars[0].first, report.scalars[0].second.back()));
  }
  return report;
}

Tensors read_tensor_files(const std::vector<std::string>& files) {
  Tensors tensors;
  for (const std::string& file : files) {
    std::error_code ignored;
    const std::size_t equals = std::filesystem::exists(file, ignored) ? std::string::npos : file.find('=');
    const std::string path = equals == std::string::npos ? file : file.substr(equals + 1);
    const std::string name =
        equals == std::string::npos ? std::filesystem::path(path).stem().string() : file.substr(0, equals);
    const std::string contents = read_file(path);
    for (auto& [key, tensor] : within(display_name(path), [&] { return read_tensors(contents, name); }))
      tensors[key] = std::move(tensor);
  }
  return tensors;
}

Tensors read_inputs(const Arguments& arguments, const std::vector<const Program*>& programs) {
  Tensors inputs = read_tensor_files(arguments.run.inputs);
  std::set<std::string_view> known{runtime::kGeneratorName};
  for (const Program* program : programs) {
    for (const ValueId input : program->inputs) known.insert(program->values[input].name);
  }
  // A saved output is the input of that name, if there is one: a backward program's, say.
  Tensors given = std::exchange(inputs, {});
  std::vector<std::string> strays;
  for (auto& [key, tensor] : given) {
    const bool is_output = key.starts_with(runtime::kOutputPrefix);
    const std::string name = key.substr(is_output ? runtime::kOutputPrefix.size() : 0);
    if (!known.contains(name)) {
      if (!is_output) strays.push_back(name);
    } else if (!is_output || !given.contains(name)) {
      inputs[name] = std::move(tensor);
    }
  }
  if (!strays.empty() && inputs.empty())
    fail("--inputs: the program has no input '{}'; `graphopt print` lists those that it has", strays[0]);
  if (!strays.empty()) spdlog::warn("--inputs: the program has no input {}", join_some(strays));
  return inputs;
}

void print_runs(const Arguments& arguments, const std::vector<RunReport>& runs,
                const std::optional<RunVerdict>& verdict) {
  if (rank_of(arguments) == 0 || (verdict && status_of(verdict->verdict()) != Status::Done))
    print_report(file_uses(arguments, false), (arguments.json ? runs_json : runs_text)(runs, verdict));
}

Status status_of(check::Verdict verdict) {
  if (verdict == check::Verdict::Proved) return Status::Done;
  return verdict == check::Verdict::Unknown ? Status::Undecided : Status::Different;
}

}  // namespace graphopt::cli
