#include "frameworks/tiling_rule.hpp"

#include <numeric>

#include "frameworks/framework.hpp"
#include "frameworks/prepare.hpp"
#include "support/assert.hpp"
#include "support/text.hpp"

namespace graphopt {
namespace {

constexpr Factor kFirstBroadcastFactor = 128;  ///< After the letters.

void drop_factor(TilingRule& rule, Factor factor) {
  for (std::vector<Factor>& factors : rule.factors) std::ranges::replace(factors, factor, kWhole);
}

/// Keeps whole any factor whose axes differ in length, or that one tensor has twice.
void drop_inconsistent_factors(TilingRule& rule) {
  const Factor window = rule.has_window() ? rule.factors[rule.source][rule.axis] : kWhole;
  std::vector<std::pair<Factor, const Extent*>> seen;
  for (Place place = 0; place < rule.places(); ++place) {
    const std::optional<Shape>& shape = rule.shapes[place];
    for (std::size_t axis = 0; shape && axis < shape->size(); ++axis) {
      const Factor factor = rule.factors[place][axis];
      if (factor == kWhole) continue;
      const auto first = std::ranges::find(seen, factor, &std::pair<Factor, const Extent*>::first);
      const bool differs = first != seen.end() && *first->second != (*shape)[axis];
      if (first == seen.end()) seen.emplace_back(factor, &(*shape)[axis]);
      if ((differs && factor != rule.grouped && factor != window) ||
          std::ranges::count(rule.factors[place], factor) > 1)
        drop_factor(rule, factor);
    }
  }
}

std::optional<OpCut> cut_reshape(const TilingRule& rule, const std::vector<std::optional<Shape>>& shapes,
                                 Place place, const Cut& cut) {
  OpCut result{.cuts = std::vector<std::optional<Cut>>(rule.places())};
  for (Place each = 0; each < rule.places(); ++each) {
    const std::optional<Shape>& shape = shapes[each];
    if (!shape || (each != rule.source && each != rule.result() && !rule.is_idle(each))) continue;
    if (!locate(*shape, cut)) return std::nullopt;
    result.cuts[each] = cut;
  }
  return result.cuts[place] ? std::optional(std::move(result)) : std::nullopt;
}

}  // namespace

std::vector<ValueId> open_packs(const Program& program, const std::vector<OpId>& producers, const Op& op) {
  std::vector<ValueId> values;
  for (const ValueId operand : op.operands) {
    const OpId producer = operand == kNone ? kNone : producers[operand];
    if (producer == kNone || program.ops[producer].facts.kind != OpKind::Pack) {
      values.push_back(operand);
    } else {
      std::ranges::copy(program.ops[producer].operands, std::back_inserter(values));
    }
  }
  return values;
}

TilingRule::TilingRule(const OpContext& call)
    : values(open_packs(call.program, call.producers, call.op)), operands(places()) {
  std::ranges::copy(call.op.results, std::back_inserter(values));
  for (const ValueId value : values) {
    const std::optional<Shape>& shape =
        shapes.emplace_back(value == kNone ? std::nullopt : shape_of(call.program.type_of(value)));
    factors.emplace_back(shape ? shape->size() : 0, kWhole);
    // Frameworks pass an empty vector for a tensor that is absent.
    const Type& type = call.type(value);
    is_void |= type.kind == Type::Kind::Tuple || (type.is_tensor() && !shape && type.dims != Integers{0});
  }
  if (operands == call.op.operands.size())
    idle.assign(call.op.facts.shape_only.begin(), call.op.facts.shape_only.end());
}

void TilingRule::label(Place place, std::string_view letters) {
  if (place >= places()) return;
  const std::optional<Shape>& shape = shapes[place];
  if (!shape) return;
  const std::size_t star = letters.find('*');
  const std::size_t named = letters.size() - (star == std::string_view::npos ? 0 : 1);
  if (named > shape->size() || (star == std::string_view::npos && named != shape->size())) {
    is_void = true;
    return;
  }
  std::size_t at = 0;
  for (const char letter : letters) {
    if (letter != '*') factors[place][at++] = letter == '.' ? kWhole : letter;
    for (std::size_t left = shape->size() - named; letter == '*' && left > 0; --left, ++at) {
      const bool broadcasts = place < operands && (*shape)[at].is_one();
      factors[place][at] = broadcasts ? kWhole : kFirstBroadcastFactor + static_cast<Factor>(left);
    }
  }
}

void TilingRule::label(std::string_view words) {
  Place place = 0;
  for (const std::string_view word : split(words, ' ')) {
    if (word != "-") label(place, word);
    ++place;
  }
}

std::size_t TilingRule::axis_of(Place place, std::int64_t index) {
  const std::int64_t rank = place < places() ? std::ssize(factors[place]) : 0;
  is_void |= index < -rank || index >= rank;
  return is_void ? 0 : static_cast<std::size_t>(index < 0 ? index + rank : index);
}

void TilingRule::keep_whole(Place place, std::int64_t index) {
  const std::size_t at = axis_of(place, index);
  if (!is_void) drop_factor(*this, factors[place][at]);
}

void label_pointwise(TilingRule& rule) {
  for (Place place = 0; place < rule.places(); ++place) rule.label(place, "*");
}

void label_alike(TilingRule& rule, const std::vector<Place>& places) {
  for (const Place place : places) {
    rule.is_void |= place >= rule.places();
    if (rule.is_void) return;
    if (!rule.shapes[place]) continue;
    rule.is_void |= rule.factors[place].size() != rule.factors[places[0]].size();
    std::iota(rule.factors[place].begin(), rule.factors[place].end(), 0);
  }
}

std::vector<std::size_t> label_reduction(TilingRule& rule, Place whole, Place place, const Integers& axes) {
  label_alike(rule, {whole});
  std::vector<std::size_t> reduced;
  for (const std::int64_t axis : axes) reduced.push_back(rule.axis_of(whole, axis));
  rule.is_void |= place >= rule.places();
  if (rule.is_void) return {};
  const std::size_t rank = rule.factors[whole].size();
  for (std::size_t axis = 0; axes.empty() && axis < rank; ++axis) reduced.push_back(axis);
  const bool keeps_axes = rule.factors[place].size() == rank;
  std::vector<Factor> left;
  for (std::size_t axis = 0; axis < rank; ++axis) {
    const bool is_reduced = std::ranges::count(reduced, axis) > 0;
    if (!is_reduced || keeps_axes) left.push_back(is_reduced ? kWhole : rule.factors[whole][axis]);
  }
  rule.is_void |= rule.shapes[place] && left.size() != rule.factors[place].size();
  if (rule.shapes[place]) rule.factors[place] = std::move(left);
  return reduced;
}

void label_permutation(TilingRule& rule, Place original, Place place, const Integers& order) {
  label_alike(rule, {original, place});
  rule.is_void |= !rule.is_void && order.size() != rule.factors[place].size();
  for (std::size_t axis = 0; !rule.is_void && axis < order.size(); ++axis)
    rule.factors[place][axis] = static_cast<Factor>(rule.axis_of(original, order[axis]));
}

std::optional<TilingRule> find_tiling_rule(const Program& program, const std::vector<OpId>& producers,
                                           const Op& op) {
  const OpRecord* record = op.facts.effect == Effect::Pure ? framework_of(program).ops.match(op) : nullptr;
  if (record == nullptr || !record->tiling || op.results.empty() || !op.captured.empty()) return std::nullopt;
  const OpContext call{program, producers, op, *record};
  TilingRule rule(call);
  if (!rule.is_void) record->tiling(call, rule);
  using Role = TilingRule::Role;
  if (rule.role == Role::Add || rule.role == Role::Multiply) rule.is_void |= rule.operands != 2;
  const bool has_source = rule.role != Role::Other && rule.role != Role::Fill;
  if (rule.is_void || (has_source && (rule.source >= rule.operands || !rule.shapes[rule.source] ||
                                      !rule.shapes[rule.result()])))
    return std::nullopt;
  drop_inconsistent_factors(rule);
  return rule;
}

std::optional<AxisCut> locate(const Shape& shape, const Cut& cut) {
  Extent before;
  for (std::size_t axis = 0; axis < shape.size() && before.divides(cut.outer); ++axis) {
    Extent outer = cut.outer / before;
    if (outer.divides(shape[axis]) && cut.size.divides(shape[axis] / outer))
      return AxisCut{axis, std::move(outer)};
    before = before * shape[axis];
  }
  return std::nullopt;
}

Shape tile_shape(Shape shape, const Cut& cut, const Extent& length) {
  const std::optional<AxisCut> found = locate(shape, cut);
  if (!found) throw InternalError("a cut spans several axes");
  shape[found->axis] = shape[found->axis] / cut.size * length;
  return shape;
}

Extent part_length(const Extent& size, std::int64_t index, std::int64_t count) {
  return {1, {fmt::format("(({}+{})/{})", size.formula(), count - 1 - index, count)}};
}

std::optional<OpCut> cut_op(const TilingRule& rule, const std::vector<std::optional<Shape>>& shapes,
                            Place place, const Cut& cut) {
  if (rule.role == TilingRule::Role::Reshape) return cut_reshape(rule, shapes, place, cut);
  const std::optional<Shape>& given = shapes[place];
  const std::optional<AxisCut> found = given ? locate(*given, cut) : std::nullopt;
  if (!given || !found || rule.factors[place][found->axis] == kWhole) return std::nullopt;
  OpCut result{std::vector<std::optional<Cut>>(rule.places()), rule.factors[place][found->axis],
               found->outer};
  result.in_window = rule.has_proper_window() && result.factor == rule.factors[rule.source][rule.axis];
  if (result.in_window && cut.size != (*given)[found->axis]) return std::nullopt;
  for (Place each = 0; each < rule.places(); ++each) {
    const std::optional<Shape>& shape = shapes[each];
    const auto factor = std::ranges::find(rule.factors[each], result.factor);
    if (!shape || factor == rule.factors[each].end()) continue;
    const auto axis = static_cast<std::size_t>(factor - rule.factors[each].begin());
    const Extent& size = result.in_window ? (*shape)[axis] : cut.size;
    if (size.is_one() || !(result.outer * size).divides((*shape)[axis])) return std::nullopt;
    result.cuts[each] = Cut{extent_before(*shape, axis) * result.outer, size};
  }
  return result;
}

Program decompose_for_tiling(const Program& program, bool draws_masks_apart) {
  const std::vector<OpId> producers = program.producers();
  Builder builder(program);
  for (const Op& op : program.ops) {
    const OpRecord* record =
        op.facts.effect == Effect::Unknown ? nullptr : framework_of(program).ops.match(op);
    const bool is_wanted = op.facts.effect == Effect::Pure || draws_masks_apart;
    if (record != nullptr && record->decompose != nullptr && is_wanted) {
      builder.set_metadata(op.metadata);
      if (record->decompose(builder, {program, producers, op, *record})) continue;
    }
    builder.append(op);
  }
  return finish_rewrite(std::move(builder));
}

}  // namespace graphopt
