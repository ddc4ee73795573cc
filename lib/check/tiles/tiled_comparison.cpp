#include "check/tiles/tiled_comparison.hpp"

#include "frameworks/decompositions.hpp"

namespace graphopt::check {
namespace {

/// Whether a random op is run for its mask alone, on a tensor that is made from nothing.
bool draws_masks_apart(const Program& program) {
  std::vector<bool> is_read(program.values.size());
  for (const Op& op : program.ops)
    op.for_each_use([&](Slot /*slot*/, ValueId value) { is_read[value] = true; });
  const std::vector<OpId> producers = program.producers();
  return std::ranges::any_of(program.ops, [&](const Op& op) {
    if (op.facts.effect != Effect::Random || op.operands.size() != 1 || op.results.size() != 2 ||
        is_read[op.results[0]])
      return false;
    const OpId source = op.operands[0] == kNone ? kNone : producers[op.operands[0]];
    return source != kNone && program.ops[source].operands.empty();
  });
}

NumberingOptions observed(NumberingOptions options, decltype(NumberingOptions::observe) observe) {
  options.observe = std::move(observe);
  return options;
}

}  // namespace

TiledComparison::TiledComparison(const Program& first, const Program& second, const NumberingOptions& options)
    : has_masks_apart(draws_masks_apart(second)),
      a(decompose_for_tiling(first, has_masks_apart, &assumes)),
      b(decompose_for_tiling(second, has_masks_apart, &assumes)),
      tiles(a, b),
      comparison(a, b, observed(options, std::bind_front(&TileMatcher::note_op_of_a, &tiles)),
                 observed(options, std::bind_front(&TileMatcher::match_op_of_b, &tiles))) {}

}  // namespace graphopt::check
