#include "rewrite/simplify_driver.hpp"

#include "analysis/memory.hpp"
#include "frameworks/framework.hpp"
#include "rewrite/simplify.hpp"
#include "support/text.hpp"

namespace graphopt {
namespace {

PassResult report(const Program& before, Simplified simplified, std::string_view if_unchanged) {
  if (before.outputs.empty()) return {.log = {.notes = {"the program has no outputs to tell what is used"}}};
  if (simplified.program.op_count() == before.op_count())
    return {.log = {.notes = {std::string(if_unchanged)}}};
  PassResult result{.program = std::move(simplified.program)};
  std::vector<std::string> parts;
  for (const auto& [key, words, count] : {std::tuple("duplicates", "repeated op", simplified.duplicates),
                                          {"copies", "copying op", simplified.copies},
                                          {"asserts", "assertion", simplified.asserts},
                                          {"unused", "unused op", simplified.unused}}) {
    result.log.counts[key] = count;
    if (count > 0) parts.push_back(count_of(static_cast<std::size_t>(count), words));
  }
  result.log.notes.push_back("removed " + join(parts));
  return result;
}

// A value that stands in for a later one lives longer. That must not undo a plan for memory, nor what a model
// recomputes by itself, so this takes the first of `choices` that keeps the peak. The last is sure to.
Simplified simplify_within_peak(const Program& program, const std::vector<SimplifyOptions>& choices) {
  const bool has_plan = std::ranges::any_of(
      program.ops, [](const Op& op) { return op.metadata.recomputed || op.facts.is_transfer(); });
  const std::int64_t peak = measure_memory(program).peak;
  for (auto choice = choices.begin();; ++choice) {
    Simplified result = simplify(program, *choice);
    if (choice + 1 == choices.end() ||
        measure_memory(result.program).peak <= peak + (has_plan ? 0 : peak / 1000))
      return result;
  }
}

}  // namespace

PassResult run_simplify(const Program& input) {
  std::vector<SimplifyOptions> choices;
  if (framework_of(input).remat.fence != nullptr) {  // fences are made of otherwise needless copies
    choices.push_back({.merging = Merging::WithinPhases, .drops_unused = true});
  } else {
    for (const Merging merging : {Merging::Anywhere, Merging::WithinPhases, Merging::WhileAlive})
      choices.push_back({.merging = merging, .drops_copies = true, .drops_unused = true});
  }
  choices.push_back({.merging = Merging::WhileAlive, .drops_unused = true});
  return report(input, simplify_within_peak(input, choices), "no op is repeated, a needless copy, or unused");
}

PassResult run_cse(const Program& input) {
  return report(
      input,
      simplify_within_peak(input, {{.merging = Merging::WithinPhases}, {.merging = Merging::WhileAlive}}),
      "no op repeats an earlier one that could stand in for it");
}

PassResult run_dce(const Program& input) {
  return report(input, simplify(input, {.drops_unused = true}), "every op is used, or has an effect");
}

PassResult run_remove_asserts(const Program& input) {
  return report(input, simplify(input, {.drops_asserts = true}), "the program asserts nothing");
}

}  // namespace graphopt
