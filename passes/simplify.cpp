// Clears out what tracing leaves in a graph, so that planners do not plan around it.

#include "rewrite/simplify.hpp"

#include <fmt/format.h>

#include "ir/text.hpp"
#include "passes/pass.hpp"

namespace graphopt {
namespace {

PassResult run(const PassInput& input) {
  // Paddle's executor overwrites values that it takes for dead, by rules that sharing them could defeat.
  if (input.program.envelope.format == Format::Pir)
    return {.log = {.notes = {"it works only on graphopt JSON"}}};
  if (input.program.outputs.empty())
    return {.log = {.notes = {"the program has no outputs to tell what is used"}}};
  Simplified simplified = simplify(input.program);
  if (simplified.program.op_count() == input.program.op_count())
    return {.log = {.notes = {"no op is repeated, a needless copy, or unused"}}};
  return {.program = std::move(simplified.program),
          .log = {.notes = {fmt::format("removed {} repeated, {} copying and {} unused ops",
                                        simplified.duplicates, simplified.copies, simplified.unused)},
                  .counts = {{"duplicates", simplified.duplicates},
                             {"copies", simplified.copies},
                             {"unused", simplified.unused}}}};
}

}  // namespace

Pass simplify_pass() {
  return {"simplify",
          "Remove repeated ops, needless copies and unused ops from graphopt JSON. Clones stay.",
          Claim::SameResults,
          {},
          run};
}

}  // namespace graphopt
