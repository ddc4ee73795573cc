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

EqualLengths assume_lengths(const Program& a, const Program& b, std::set<std::string>& assumes) {
  if (!lacks_names(a) || !lacks_names(b)) return {};
  const EqualLengths checked = find_checked_lengths(b);
  EqualLengths equal = checked.empty() ? find_equal_lengths(a) : checked;
  for (const auto& [name, length] : equal)
    assumes.insert(name + " is " + length.formula() + (checked.empty() ? "" : ", which B checks"));
  return equal;
}

// The ops that a decomposition adds get their formulas as those in the other program do.
Program decomposed(const Program& program, const EqualLengths& equal, bool draws_masks_apart,
                   std::set<std::string>& assumes) {
  if (!lacks_names(program)) return decompose_for_tiling(program, draws_masks_apart, &assumes);
  return name_lengths(decompose_for_tiling(name_lengths(program, equal), draws_masks_apart, &assumes), equal);
}

NumberingOptions observed(NumberingOptions options, decltype(NumberingOptions::observe) observe) {
  options.observe = std::move(observe);
  return options;
}

}  // namespace

TiledComparison::TiledComparison(const Program& first, const Program& second, const NumberingOptions& options)
    : has_masks_apart(draws_masks_apart(second)),
      equal_lengths(assume_lengths(first, second, assumes)),
      a(decomposed(first, equal_lengths, has_masks_apart, assumes)),
      b(decomposed(second, equal_lengths, has_masks_apart, assumes)),
      tiles(a, b),
      comparison(a, b, observed(options, std::bind_front(&TileMatcher::note_op_of_a, &tiles)),
                 observed(options, std::bind_front(&TileMatcher::match_op_of_b, &tiles))) {}

}  // namespace graphopt::check
