#include <limits>

#include "passes/registry.hpp"
#include "support/error.hpp"
#include "training/drivers/drivers.hpp"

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
    if (options.given(name) && kind != owner) fail("{}: this option is for kind={}", name, owner);
  }
  for (const char* name : {"momentum", "beta1", "beta2"}) {
    if (static_cast<float>(std::min(options.number(name), 1.0)) == 1)
      fail("{}: {} would make the optimizer's state grow for ever; it must be below 1 in float32", name,
           options.text(name));
  }
  if (settings.nesterov && settings.momentum == 0) fail("nesterov: this option needs a momentum above 0");
  // Paddle keeps these as float32.
  if (static_cast<float>(std::min(settings.epsilon, 1.0)) == 0)
    fail("epsilon: the value must be above 0, or a zero gradient gives NaN");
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
    if (settings.clipping_limit == 0) fail("{}: the value must be above 0", name);
  }
  settings.has_master_weights = options.flag("master_weights");
  return settings;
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
           {"clip_global_norm", Kind::Number, "", "clip all gradients by their joint norm"},
           {"master_weights", Kind::Flag, "true", "update half-precision parameters in a float32 copy"}},
          [](const Program& program, const Options& options, const PassSettings& /*settings*/) {
            return run_optimizer(program, read_settings(options), options.list("no_decay"));
          },
          true};
}

}  // namespace graphopt
