#include <set>

#include "analysis/phases.hpp"
#include "analysis/traffic.hpp"
#include "frameworks/framework.hpp"
#include "frameworks/prepare.hpp"
#include "ir/storages.hpp"
#include "support/error.hpp"
#include "tools/graphopt/running.hpp"

namespace graphopt::cli {
namespace {

// graphopt JSON returns outputs by position, so B's go by A's names.
Tensors under_names_of(const Program& a, const Program& b, runtime::NamedTensors results) {
  Tensors tensors(std::move_iterator(results.begin()), std::move_iterator(results.end()));
  if (a.outputs.size() != b.outputs.size() || b.dialect == Dialect::Paddle) return tensors;
  Tensors outputs;
  for (std::size_t i = 0; i < b.outputs.size(); ++i) {
    const auto found = tensors.find(std::string(runtime::kOutputPrefix) + b.outputs[i].name);
    if (found != tensors.end())
      outputs[std::string(runtime::kOutputPrefix) + a.outputs[i].name] = found->second;
  }
  std::erase_if(tensors, [](const auto& entry) { return entry.first.starts_with(runtime::kOutputPrefix); });
  tensors.merge(outputs);
  return tensors;
}

// Runs both again, and compares the values that have one name in both.
std::string find_first_value(const Arguments& arguments, const Program& a, const Program& b,
                             Tensors& inputs) {
  const auto fingerprints = [&](std::size_t position, const Program& program) {
    Run execution(arguments, position, program, compile(arguments, position, program), inputs);
    std::vector<std::vector<std::pair<ValueId, std::size_t>>> steps;
    for (std::int64_t step = 0; step < std::min<std::int64_t>(arguments.run.steps, 3); ++step)
      steps.push_back(runtime::fingerprint_step(program, execution.machine()));
    return steps;
  };
  const auto of_a = fingerprints(0, a);
  const auto of_b = fingerprints(1, b);
  for (std::size_t step = 0; step < of_a.size(); ++step) {
    std::map<std::string, std::size_t> in_a;
    for (const auto& [value, print] : of_a[step]) in_a[a.label(value)] = print;
    for (const auto& [value, print] : of_b[step]) {
      const auto twin = in_a.find(b.label(value));
      if (twin != in_a.end() && twin->second != print)
        return fmt::format("{}, from {} of B, in step {}", b.label(value), b.place(b.producers()[value]),
                           step + 1);
    }
  }
  return {};
}

/// The inputs that only the update writes.
std::set<std::string> updated_state(const Program& program) {
  const Storages storages(program);
  const Phases phases = infer_phases(program);
  const std::vector<std::vector<OpId>> writers = find_writers(program, storages);
  std::set<std::string> names;
  for (StorageId id = 0; id < storages.all.size(); ++id) {
    const auto is_update = [&](OpId op) { return phases.of_op[op] == Phase::Update; };
    if (storages.all[id].defined_at == kNone && std::ranges::any_of(writers[id], is_update))
      names.insert(program.label(storages.all[id].owner));
  }
  return names;
}

/// The program with its gradients as further outputs, in the order of their parameters' names.
Program with_gradients(const Program& program, const std::map<std::string, std::string>& gradients) {
  std::map<std::string, ValueId> by_label;
  for (const Op& op : program.ops) {
    for (const ValueId result : op.results) by_label[program.label(result)] = result;
  }
  Builder builder(program);
  for (const Op& op : program.ops) builder.append(op);
  for (const auto& [parameter, label] : gradients) {
    if (!by_label.contains(label))
      cannot_run("B has no value {}, which is the gradient of '{}' in A", label, parameter);
    framework_of(program).declare_output(builder, by_label[label], parameter + std::string(kGradientSuffix));
  }
  return finish_rewrite(std::move(builder));
}

/// For each parameter, the label of its gradient as the update gets it: before any exchange, clipping or
/// decay.
std::map<std::string, std::string> gradients_of(const Program& program) {
  const Phases phases = infer_phases(program);
  const std::vector<OpId> producers = program.producers();
  const std::vector<bool> averages = find_gradient_exchange(program).averages;
  std::map<std::string, std::string> labels;
  for (const Op& op : program.ops) {
    if (!op.facts.update) continue;
    ValueId gradient = op.operands[op.facts.update->gradient];
    for (OpId source = producers[gradient];
         source != kNone && (phases.of_op[source] == Phase::Update || averages[source]) &&
         !program.ops[source].operands.empty() && program.ops[source].operands[0] != kNone;
         source = producers[gradient])
      gradient = program.ops[source].operands[0];
    if (program.type_of(gradient).is_tensor() && !program.values[gradient].is_input())
      labels[program.label(op.operands[op.facts.update->parameter])] = program.label(gradient);
  }
  return labels;
}

/// What is `excused` need only be finite in B.
Status compare_runs(const Arguments& arguments, const Program& a, const Program& b,
                    const std::set<std::string>& excused) {
  const std::vector<std::string>& devices = arguments.run.devices;
  if (devices.size() > 2) fail("--device: give one, or one for A and one for B");
  runtime::Executable compiled_a = compile(arguments, 0, a);
  runtime::Executable compiled_b = compile(arguments, 1, b);
  Tensors inputs = read_inputs(arguments, {&a, &b});
  std::vector<RunReport> reports;
  const auto results_of = [&](const Program& program, runtime::Executable executable) {
    Run execution(arguments, reports.size(), program, std::move(executable), inputs);
    reports.push_back(execution.take_steps());
    return runtime::read_results(program, execution.machine());
  };
  runtime::NamedTensors of_a = results_of(a, std::move(compiled_a));
  Tensors of_b = under_names_of(a, b, results_of(b, std::move(compiled_b)));

  // State that B lacks is left as it was, and an output that it lacks is a difference.
  for (const auto& [name, tensor] : of_a) {
    if (!of_b.contains(name)) of_b[name] = inputs.contains(name) ? inputs[name] : Tensor{};
  }
  for (auto& [name, tensor] : of_a) {
    if (excused.contains(name)) tensor = of_b[name];
  }
  const bool is_one_device = reports[0].device == reports[1].device;
  RunVerdict verdict{
      .tolerance = arguments.run.tolerance.value_or(
          is_one_device && !arguments.rounding_may_differ ? 0 : runtime::rounding_tolerance(a))};
  verdict.comparison = runtime::compare(of_a, of_b, verdict.tolerance);
  if (b.outputs.size() > a.outputs.size()) {
    verdict.comparison.different.push_back(b.outputs.back().name);
    verdict.comparison.first_difference = "B has more outputs than A";
  } else if (!verdict.comparison.different.empty() && verdict.tolerance == 0 && reports[0].ranks == 1) {
    verdict.first_value = find_first_value(arguments, a, b, inputs);
  }
  print_runs(arguments, reports, verdict);
  return status_of(verdict.verdict());
}

}  // namespace

Status verify_by_running(const Arguments& arguments, const Program& a, const Program& b) {
  if (!arguments.updates_may_differ) return compare_runs(arguments, a, b, {});
  if (arguments.run.steps > 1) fail("--steps: if the updates may differ, so may every step after the first");
  const std::map<std::string, std::string> gradients = gradients_of(a);
  return compare_runs(arguments, with_gradients(a, gradients), with_gradients(b, gradients),
                      updated_state(a));
}

}  // namespace graphopt::cli
