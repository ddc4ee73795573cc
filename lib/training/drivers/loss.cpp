// Gives an inference export a loss to train on.

#include "frameworks/framework.hpp"
#include "frameworks/prepare.hpp"
#include "rewrite/simplify_driver.hpp"
#include "support/error.hpp"
#include "support/text.hpp"
#include "training/drivers/drivers.hpp"

namespace graphopt {
namespace {

constexpr const char* kLossName = "loss";

const Output& choose_output(const Program& program, const std::optional<std::string>& name) {
  std::vector<std::string> names;
  for (const Output& output : program.outputs) names.push_back(output.name);
  if (names.empty()) fail("the program fetches nothing to put a loss on");
  if (std::ranges::count(names, kLossName) > 0) fail("the program has an output named loss already");
  if (!name && names.size() > 1) fail("output: say which of {} the loss is of", join_some(names));
  const auto output = std::ranges::find(program.outputs, name.value_or(names[0]), &Output::name);
  if (output == program.outputs.end())
    fail("output: '{}' is none of the outputs, which are {}", name.value_or(""), join_some(names));
  const Type& type = program.type_of(output->value);
  if (!type.is_tensor() || !is_float(type.element))
    fail("output: '{}' is {}, not real numbers", output->name, to_string(type));
  return *output;
}

}  // namespace

PassResult run_loss(const Program& input, const LossOptions& options) {
  const Framework& framework = framework_of(input);
  if (!framework.training)
    fail("the pass works only on Paddle programs; give a PyTorch loss to graphopt.torch.export");
  if (std::ranges::any_of(input.ops, [](const Op& op) { return op.facts.kind == OpKind::Gradient; }))
    fail("the program has a backward pass already");
  const Output& output = choose_output(input, options.output);

  Builder builder(input);
  if (!options.keeps_outputs) builder.forget_outputs();
  for (const Op& op : input.ops) {
    if (options.keeps_outputs || op.facts.effect != Effect::Output) builder.append(op);
  }
  builder.set_metadata({.scope = "Loss"});
  const AddedLoss added = framework.training->append_loss(builder, input, output.value, options.settings);
  for (auto id = static_cast<ValueId>(input.values.size()); id < builder.program().values.size(); ++id)
    builder.value(id).stops_gradient = builder.value(id).is_input();
  framework.declare_output(builder, added.loss, kLossName);
  Program program = finish_rewrite(std::move(builder));
  program.bindings.insert(added.sizes.begin(), added.sizes.end());
  prepare(program);

  std::vector<std::string> labels;
  for (const ValueId value : program.inputs) {
    if (program.values[value].origin == Origin::Data)
      labels.push_back(fmt::format("{}: {}", program.label(value), to_string(program.type_of(value))));
  }
  PassResult result;
  result.log.notes.push_back(
      fmt::format("'{}' is fetched, from '{}'; the step is fed {}", kLossName, output.name, join(labels)));
  if (added.bypassed != kNone)
    result.log.notes.push_back(
        fmt::format("the loss takes the scores before {}", input.place(added.bypassed)));
  if (added.takes_probabilities) result.log.notes.emplace_back("the loss takes the output for probabilities");
  if (options.keeps_outputs) {
    result.program = std::move(program);
  } else {
    result.claim = Claim::Nothing;
    result.program = run_dce(program).program.value_or(program);
  }
  return result;
}

}  // namespace graphopt
