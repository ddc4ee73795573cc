// Writes a step as a forward and a backward program.

#include "training/split.hpp"

#include <fmt/format.h>

#include "check/proof.hpp"
#include "support/error.hpp"
#include "support/text.hpp"
#include "training/drivers/drivers.hpp"

namespace graphopt {

PassResult run_split(const Program& input, const SplitOptions& options) {
  const bool is_inference = options.inference;
  if (is_inference && !options.backward_file.empty())
    fail("backward: with `inference` there is no backward program");
  Halves halves = is_inference ? keep_inference(input) : split_step(input);
  const Manifest& manifest = halves.manifest;
  PassResult result{.claim = is_inference ? std::optional(Claim::Nothing) : std::nullopt};
  result.log.counts = {{"saved", std::ssize(manifest.saved)},
                       {"shape_only", std::ssize(manifest.shape_only)}};
  if (is_inference) {
    result.log.notes.push_back(
        fmt::format("kept {} of {} ops, in test mode", halves.forward.ops.size(), input.ops.size()));
    const auto draws =
        std::ranges::find(halves.forward.ops, Effect::Random, [](const Op& op) { return op.facts.effect; });
    if (draws != halves.forward.ops.end())
      result.log.warnings.push_back(draws->name + " still draws random numbers");
  } else if (!halves.backward) {
    result.log.warnings.emplace_back(
        "the program has no backward pass, so none is written; `backward` adds one");
  } else {
    result.log.notes.push_back(
        fmt::format("the forward program saves {}, and {} needed for shape alone; the figures are for both "
                    "programs in turn",
                    count_of(manifest.saved.size(), "value"), manifest.shape_only.size()));
    result.whole = check::join_programs(halves.forward, *halves.backward, input);
  }
  result.companions = Companions{std::move(halves.manifest), std::move(halves.backward),
                                 options.backward_file, options.manifest_file};
  result.program = std::move(halves.forward);
  return result;
}

}  // namespace graphopt
