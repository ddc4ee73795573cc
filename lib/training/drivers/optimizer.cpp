// Appends an update to a program that returns its gradients.

#include <array>
#include <map>

#include "analysis/selector.hpp"
#include "frameworks/framework.hpp"
#include "frameworks/prepare.hpp"
#include "support/error.hpp"
#include "support/text.hpp"
#include "training/drivers/drivers.hpp"

namespace graphopt {

PassResult run_optimizer(const Program& program, const OptimizerSettings& settings,
                         const std::vector<std::string>& no_decay) {
  const std::optional<TrainingOps>& training = framework_of(program).training;
  if (!training)
    fail("the pass works only on Paddle programs; give a PyTorch optimizer to graphopt.torch.export");
  if (std::ranges::any_of(program.ops, [](const Op& op) { return op.facts.update.has_value(); }))
    fail("the program has an optimizer already");

  const std::vector<ValueId> undecayed = within("no_decay", [&] { return select_inputs(program, no_decay); });

  std::map<std::string, ValueId> parameters;
  for (const ValueId value : program.inputs) {
    if (program.values[value].persistent)
      parameters[program.values[value].name + std::string(kGradientSuffix)] = value;
  }
  Builder builder(program);
  std::vector<Trainable> trainables;
  auto output = program.outputs.begin();
  for (const Op& op : program.ops) {
    const auto found = op.facts.effect == Effect::Output ? parameters.find(output++->name) : parameters.end();
    if (found == parameters.end()) {
      builder.append(op);
    } else {
      trainables.push_back(
          {found->second, op.operands[0], !std::ranges::binary_search(undecayed, found->second)});
      parameters.erase(found);
    }
  }
  if (trainables.empty())
    fail("the program fetches no parameter's gradient as NAME{}; run `backward` first", kGradientSuffix);
  PassResult result{.log = {.notes = {fmt::format("{} updates {}",
                                                  std::array{"sgd", "momentum", "adamw"}.at(
                                                      static_cast<std::size_t>(settings.kind)),
                                                  count_of(trainables.size(), "parameter"))},
                            .counts = {{"updated_parameters", std::ssize(trainables)}}}};
  if (std::ranges::any_of(program.values,
                          [](const Value& value) { return value.origin == Origin::Gradient; }))
    result.log.notes.emplace_back(
        "the step has no loss, and must be fed its outputs' gradients; the passes loss and "
        "backward{loss=loss} give it one");
  builder.set_metadata({.phase = Phase::Update});
  training->append_update(builder, settings, std::move(trainables));
  result.program = finish_rewrite(std::move(builder));
  return result;
}

}  // namespace graphopt
