#include "passes/registry.hpp"
#include "support/error.hpp"
#include "training/drivers/drivers.hpp"

namespace graphopt {
namespace {

/// In the order of `LossSettings::Kind`.
std::vector<std::string> loss_kinds() { return {"cross_entropy", "bce", "mse", "l1", "ctc"}; }

LossSettings read_loss(const Options& options) {
  const std::vector<std::string> kinds = loss_kinds();
  const std::string kind = options.text("kind");
  for (const auto& [name, owner] : {std::pair("axis", "cross_entropy"), {"blank", "ctc"}}) {
    if (options.given(name) && kind != owner) fail("{}: this option is for kind={}", name, owner);
  }
  if (options.given("takes") && (kind == "mse" || kind == "l1"))
    fail("takes: kind={} takes the output as it is", kind);
  if (options.text("label").empty()) fail("label: this option needs a name");
  return {static_cast<LossSettings::Kind>(std::ranges::find(kinds, kind) - kinds.begin()),
          options.text("label"), options.if_given("axis", &Options::count), options.count("blank"),
          options.given("takes") ? std::optional(options.text("takes") == "probabilities") : std::nullopt};
}

}  // namespace

Pass loss_pass() {
  using Kind = OptionSpec::Kind;
  return {"loss",
          "Append a loss to a Paddle inference export, with inputs for its labels. It is fetched as `loss`.",
          Claim::SameForward,
          {{"kind", Kind::Choice, "cross_entropy", "which loss", loss_kinds()},
           {"output", Kind::Text, "", "the output that it judges, if there are several"},
           {"label", Kind::Text, "label", "the name of the added input"},
           {"axis", Kind::Count, "", "of the classes; by default that of the model's softmax, or the last"},
           {"blank", Kind::Count, "0", "CTC's class for no label"},
           {"takes",
            Kind::Choice,
            "",
            "what the output holds, if the model's last ops do not tell",
            {"scores", "probabilities"}},
           {"keep_outputs", Kind::Flag, "false", "fetch the model's outputs too, which then stay in memory"}},
          [](const Program& program, const Options& options, const PassSettings& /*settings*/) {
            return run_loss(program, {read_loss(options), options.if_given("output", &Options::text),
                                      options.flag("keep_outputs")});
          },
          true};
}

}  // namespace graphopt
