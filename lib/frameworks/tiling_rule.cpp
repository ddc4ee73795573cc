#include "frameworks/tiling_rule.hpp"

#include <numeric>

#include "frameworks/framework.hpp"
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
  std::vector<Factor> dropped;
  for (TensorIndex place = 0; place < rule.places(); ++place) {
    const std::optional<Shape>& shape = rule.shapes[place];
    for (std::size_t axis = 0; shape && axis < shape->size(); ++axis) {
      const Factor factor = rule.factors[place][axis];
      if (factor == kWhole) continue;
      const auto first = std::ranges::find(seen, factor, &std::pair<Factor, const Extent*>::first);
      const bool differs = first != seen.end() && *first->second != (*shape)[axis];
      if (first == seen.end()) seen.emplace_back(factor, &(*shape)[axis]);
      const bool clashes = differs && factor != rule.grouped && factor != window;
      if (clashes) rule.unequal.emplace_back(*first->second, (*shape)[axis]);
      if (clashes || std::ranges::count(rule.factors[place], factor) > 1) dropped.push_back(factor);
    }
  }
  for (const Factor factor : dropped) drop_factor(rule, factor);
}

}  // namespace

std::vector<ValueId> open_packs(const Program& program, const std::vector<OpId>& producers, const Op& op) {
  if (const auto split_source = framework_of(program).tiles.split_source) {
    if (const ValueId source = split_source(program, producers, op); source != kNone) return {source};
  }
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

void TilingRule::label(TensorIndex place, std::string_view letters) {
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
  TensorIndex place = 0;
  for (const std::string_view word : split(words, ' ')) {
    if (word != "-") label(place, word);
    ++place;
  }
}

std::size_t TilingRule::axis_of(TensorIndex place, std::int64_t index) {
  const std::int64_t rank = place < places() ? std::ssize(factors[place]) : 0;
  is_void |= index < -rank || index >= rank;
  return is_void ? 0 : static_cast<std::size_t>(index < 0 ? index + rank : index);
}

void TilingRule::keep_whole(TensorIndex place, std::int64_t index) {
  const std::size_t at = axis_of(place, index);
  if (!is_void) drop_factor(*this, factors[place][at]);
}

void label_pointwise(TilingRule& rule) {
  for (TensorIndex place = 0; place < rule.places(); ++place) rule.label(place, "*");
}

void label_alike(TilingRule& rule, const std::vector<TensorIndex>& places) {
  for (const TensorIndex place : places) {
    rule.is_void |= place >= rule.places();
    if (rule.is_void) return;
    if (!rule.shapes[place]) continue;
    rule.is_void |= rule.factors[place].size() != rule.factors[places[0]].size();
    std::iota(rule.factors[place].begin(), rule.factors[place].end(), 0);
  }
}

std::vector<std::size_t> label_reduction(TilingRule& rule, TensorIndex whole, TensorIndex place,
                                         const Integers& axes) {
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

void label_permutation(TilingRule& rule, TensorIndex original, TensorIndex place, const Integers& order) {
  label_alike(rule, {original, place});
  rule.is_void |= !rule.is_void && order.size() != rule.factors[place].size();
  for (std::size_t axis = 0; !rule.is_void && axis < order.size(); ++axis)
    rule.factors[place][axis] = static_cast<Factor>(rule.axis_of(original, order[axis]));
}

namespace {

/// It may be void.
std::optional<TilingRule> make_rule(const Program& program, const std::vector<OpId>& producers,
                                    const Op& op) {
  const OpRecord* record = op.facts.effect == Effect::Pure ? framework_of(program).ops.match(op) : nullptr;
  if (record == nullptr || !record->tiling || op.results.empty() || !op.captured.empty()) return std::nullopt;
  const OpContext call{program, producers, op, *record};
  // A result that may not be allocated can be tiled where it is made, but cannot be sliced.
  const auto needs_unsafe_slice = [&](ValueId operand) {
    const Op* source = call.producer(operand);
    const OpRecord* maker = source == nullptr ? nullptr : framework_of(program).ops.match(*source);
    return maker != nullptr && !maker->tiling &&
           std::ranges::any_of(source->facts.unreliable,
                               [&](Slot slot) { return source->results[slot] == operand; });
  };
  if (std::ranges::any_of(op.operands, needs_unsafe_slice)) return std::nullopt;
  TilingRule rule(call);
  if (!rule.is_void) record->tiling(call, rule);
  using Role = TilingRule::Role;
  if (rule.role == Role::Add || rule.role == Role::Multiply) rule.is_void |= rule.operands != 2;
  const bool has_source = rule.role != Role::Other && rule.role != Role::Fill;
  rule.is_void |= has_source &&
                  (rule.source >= rule.operands || !rule.shapes[rule.source] || !rule.shapes[rule.result()]);
  if (!rule.is_void) drop_inconsistent_factors(rule);
  return rule;
}

}  // namespace

std::optional<TilingRule> find_tiling_rule(const Program& program, const std::vector<OpId>& producers,
                                           const Op& op) {
  std::optional<TilingRule> rule = make_rule(program, producers, op);
  if (rule && rule->is_void) rule.reset();
  return rule;
}

std::vector<std::pair<Extent, Extent>> find_unequal_lengths(const Program& program,
                                                            const std::vector<OpId>& producers,
                                                            const Op& op) {
  const std::optional<TilingRule> rule = make_rule(program, producers, op);
  return rule ? rule->unequal : std::vector<std::pair<Extent, Extent>>();
}

}  // namespace graphopt
