// Appends an update to a program that returns its gradients.

#include <limits>
#include <map>
#include <set>

#include "analysis/selector.hpp"
#include "frameworks/framework.hpp"
#include "frameworks/prepare.hpp"
#include "pipeline/pass.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace graphopt {
namespace {

OptimizerSettings read_settings(const Options& options) {
  using Clipping = OptimizerSettings::Clipping;
  using Kind = OptimizerSettings::Kind;
  const std::string kind = options.text("kind");
  OptimizerSettings settings{kind == "sgd" ? Kind::Sgd : (kind == "momentum" ? Kind::Momentum : Kind::AdamW),
                             options.number("lr"),
                             options.number("momentum"),
                             options.flag("nesterov"),
                             options.number("beta1"),
                             options.number("beta2"),
                             options.number("epsilon")};
  for (const auto& [name, owner] : {std::pair("momentum", "momentum"),
                                    {"nesterov", "momentum"},
                                    {"beta1", "adamw"},
                                    {"beta2", "adamw"},
                                    {"epsilon", "adamw"}}) {
    if (options.given(name) && kind != owner) fail("{}: it is for kind={}", name, owner);
  }
  for (const char* name : {"momentum", "beta1", "beta2"}) {
    if (options.number(name) >= 1)
      fail("{}: {} would make the optimizer's state grow for ever; it must be below 1", name,
           options.text(name));
  }
  if (settings.nesterov && settings.momentum == 0) fail("nesterov: it needs a momentum above 0");
  // Paddle keeps these as float32.
  if (static_cast<float>(std::min(settings.epsilon, 1.0)) == 0)
    fail("epsilon: it must be above 0, or a zero gradient gives NaN");
  for (const char* name : {"lr", "epsilon", "weight_decay", "clip_value", "clip_norm", "clip_global_norm"}) {
    if (options.given(name) && options.number(name) > std::numeric_limits<float>::max())
      fail("{}: {} is too large for float32", name, options.text(name));
  }
  settings.weight_decay =
      options.given("weight_decay") ? options.number("weight_decay") : (kind == "adamw" ? 0.01 : 0);
  if (options.given("no_decay") && kind != "adamw" && !options.given("weight_decay"))
    fail("no_decay: nothing decays without weight_decay");
  for (const auto& [name, clipping] : {std::pair("clip_value", Clipping::Value),
                                       {"clip_norm", Clipping::Norm},
                                       {"clip_global_norm", Clipping::GlobalNorm}}) {
    if (!options.given(name)) continue;
    if (settings.clipping != Clipping::None) fail("{}: give only one way to clip", name);
    settings.clipping = clipping;
    settings.clipping_limit = options.number(name);
    if (settings.clipping_limit == 0) fail("{}: it must be above 0", name);
  }
  return settings;
}

PassResult run_optimizer(const PassInput& input) {
  const Program& program = input.program;
  const GradientRules* calculus = framework_of(program).calculus();
  if (calculus == nullptr)
    fail("it works only on Paddle programs; give a PyTorch optimizer to graphopt.torch.export");
  if (std::ranges::any_of(program.ops, [](const Op& op) { return op.facts.update.has_value(); }))
    fail("the program has an optimizer already");
  const OptimizerSettings settings = read_settings(input.options);
  const std::vector<ValueId> spared =
      within("no_decay", [&] { return select_inputs(program, input.options.list("no_decay")); });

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
          {found->second, op.operands[0], !std::ranges::binary_search(spared, found->second)});
      parameters.erase(found);
    }
  }
  if (trainables.empty())
    fail("the program fetches no parameter's gradient as NAME{}; run `backward` first", kGradientSuffix);
  PassResult result{.log = {.notes = {fmt::format("{} updates {}", input.options.text("kind"),
                                                  count_of(trainables.size(), "parameter"))},
                            .counts = {{"updated_parameters", std::ssize(trainables)}}}};
  builder.set_metadata({.phase = Phase::Update});
  calculus->append_update(builder, settings, std::move(trainables));
  result.program = std::move(builder).finish();
  prepare(*result.program);
  return result;
}

}  // namespace

Pass optimizer_pass() {
  using Kind = OptionSpec::Kind;
  return {"optimizer",
          "Append Paddle's SGD, Momentum or AdamW update for the gradients that `backward` found.",
          Claim::Nothing,
          {{"kind", Kind::Choice, "momentum", "which optimizer", {"sgd", "momentum", "adamw"}},
           {"lr", Kind::Number, "0.001", "the learning rate, until the bridge sets another"},
           {"momentum", Kind::Number, "0.9", "Momentum's factor"},
           {"nesterov", Kind::Flag, "false", "Nesterov's momentum"},
           {"beta1", Kind::Number, "0.9", "AdamW's decay of the mean"},
           {"beta2", Kind::Number, "0.999", "AdamW's decay of the mean square"},
           {"epsilon", Kind::Number, "1e-8", "AdamW's epsilon"},
           {"weight_decay", Kind::Number, "",
            "L2 decay, by default none; for AdamW decoupled, and by default 0.01"},
           {"no_decay", Kind::List, "", "selectors of parameters that do not decay"},
           {"clip_value", Kind::Number, "", "clip each entry of a gradient"},
           {"clip_norm", Kind::Number, "", "clip each gradient by its norm"},
           {"clip_global_norm", Kind::Number, "", "clip all gradients by their joint norm"}},
          run_optimizer};
}

}  // namespace graphopt
