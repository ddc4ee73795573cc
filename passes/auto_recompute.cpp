#include "passes/remat_options.hpp"
#include "support/error.hpp"

namespace graphopt {
namespace {

std::optional<double> read_overhead(const Options& options) {
  if (!options.given("max_overhead")) return std::nullopt;
  return within("max_overhead", [&] { return parse_share(options.text("max_overhead")); });
}

}  // namespace

Pass auto_recompute_pass() {
  using Kind = OptionSpec::Kind;
  return {"auto-recompute",
          "Choose what to recompute by a minimum cut. The default policy weighs memory against time and "
          "never raises the peak.",
          Claim::SameResults,
          {{"policy",
            Kind::Choice,
            "memory",
            "weigh memory against time, or follow Paddle's rules for a fusing compiler",
            {"memory", "fusion"}},
           {"max_overhead", Kind::Number, "",
            "memory policy: take the lowest peak within this much added time, such as 10%"},
           {"aggressive", Kind::Flag, "false", "fusion policy: ban only random and compute-intensive ops"},
           {"recomputable_ops", Kind::List, "",
            "the op types that may be recomputed, in place of the policy's own choice"},
           exclude_option(),
           dropout_option(),
           fences_option()},
          [](const Program& program, const Options& options, const PassSettings& settings) {
            return auto_recompute(program,
                                  {.remat = read_remat_options(options),
                                   .follows_fusion_rules = options.text("policy") == "fusion",
                                   .aggressive = options.flag("aggressive"),
                                   .max_overhead = read_overhead(options),
                                   .recomputable_ops = options.list("recomputable_ops")},
                                  settings);
          }};
}

}  // namespace graphopt
