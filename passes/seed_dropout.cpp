// The first half of recompute{dropout=seed} on its own, so that `verify` has a program to compare with.

#include "passes/registry.hpp"
#include "rewrite/apply.hpp"

namespace graphopt {

Pass seed_dropout_pass() {
  return {
      "seed-dropout",
      "Give each dropout a seed of its own, drawn every step. This changes the masks, so nothing is proved.",
      Claim::Nothing,
      {},
      [](const Program& program, const Options& /*options*/, const PassSettings& /*settings*/) {
        PassResult result{.program = seed_random_ops(program)};
        result.log.notes.emplace_back(
            result.program ? "dropout now draws from inserted seeds, so its masks differ from the input's"
                           : "no dropout draws from the global generator");
        return result;
      }};
}

}  // namespace graphopt
