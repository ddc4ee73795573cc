// Matches the ops of B to the ops of A that they are tiles of.

#include "check/tiles/tiles.hpp"

#include <cmath>
#include <utility>

#include <fmt/ranges.h>

#include "check/numbering.hpp"

namespace graphopt::check {
namespace {

using Role = TilingRule::Role;
using Shapes = std::vector<std::optional<Shape>>;

bool is_among(const auto& items, const auto& item) { return std::ranges::find(items, item) != items.end(); }

/// How a value lies in memory: the order of its storage's axes, and the views that lead from there. A copy
/// keeps it, and so does a reshape of what is row-major.
std::string layout_of(const Program& program, const std::vector<OpId>& producers, ValueId value) {
  constexpr int kMostHops = 256;
  std::string views;
  std::string reshapes;
  for (int hops = 0; producers[value] != kNone && hops < kMostHops; ++hops) {
    const Op& op = program.ops[producers[value]];
    const auto slot = static_cast<Slot>(std::ranges::find(op.results, value) - op.results.begin());
    const Slot source = op.facts.is_copy() ? 0 : op.facts.viewed_by(slot);
    if (source == kNone) {
      const Integers order = slot < op.facts.dim_orders.size() ? op.facts.dim_orders[slot] : Integers();
      return order.empty() ? views : fmt::format("{}{}{}", views, reshapes, order);
    }
    if (!op.facts.is_copy() && !op.facts.may_write(source)) {
      const std::optional<TilingRule> rule = find_tiling_rule(program, producers, op);
      reshapes += op.name + ' ';
      if (!rule || rule->role != Role::Reshape) views += std::exchange(reshapes, "");
    }
    value = op.operands[source];
  }
  return views + reshapes + (producers[value] == kNone ? program.values[value].name : "");
}

/// Takes `wanted` from the front of `parts`, if one of them can be moved there and is then the same.
bool take_first(std::vector<Part>& parts, const Part& wanted) {
  for (std::size_t from = 0; from < parts.size(); ++from) {
    std::vector<Part> moved = parts;
    std::size_t at = from;
    while (at > 0 && commute(moved[at - 1], moved[at])) --at;
    if (at > 0 || !is_same(moved[0], wanted)) continue;
    parts.assign(moved.begin() + 1, moved.end());
    return true;
  }
  return false;
}

/// Counts a static part in the elements of its axis, as a window does.
std::optional<Part> in_elements(Part part, const Shape& shape, std::size_t axis) {
  const std::optional<AxisCut> found = locate(shape, part.cut);
  if (!found || found->axis != axis || !found->outer.is_one() || !shape[axis].is_static())
    return std::nullopt;
  const std::int64_t times = shape[axis].number / part.count;
  return Part{{part.cut.outer, shape[axis]}, shape[axis].number, part.begin * times, part.end * times};
}

/// Where the result of a tile of a slice, or of its gradient, lies within the whole result.
bool move_through_window(const TilingRule& whole, const TilingRule& tile, std::int64_t from, std::int64_t to,
                         Part& part) {
  const std::int64_t length = tile.shapes[tile.result()].value_or(Shape()).at(tile.axis).number;
  if (whole.role == Role::Unslice) {
    // A tile pads with zeros only beyond the ends of the whole operand.
    const bool pads_after = tile.start + part.end - part.begin < length;
    if ((tile.start > 0 && part.begin > 0) || (pads_after && part.end < from)) return false;
  }
  part.begin += whole.role == Role::Slice ? tile.start - whole.start : whole.start - tile.start;
  part.end = part.begin + length;
  part.count = to;
  return part.begin >= 0 && part.end <= to;
}

}  // namespace

/// What a tile's operands are of the operands of an op of A.
struct TileMatcher::Reading {
  std::vector<std::vector<Part>> parts;  ///< By operand: those that no cut of the op has explained yet.
  std::vector<bool> fits_any_tile;       ///< It is idle, or has one number throughout.
  TermId unit = kNone;
};

TileMatcher::TileMatcher(const Program& a, const Program& b) : a_(a), b_(b) {}

void TileMatcher::note_op_of_a(OpId id, std::span<const TermId> operands, std::span<const TermId> results) {
  const Op& op = a_.ops[id];
  WholeOp& whole = wholes_[id];
  whole.terms.assign(operands.begin(), operands.end());
  whole.terms.insert(whole.terms.end(), results.begin(), results.end());
  std::vector<ValueId> values = open_packs(a_, producers_a_, op);
  values.insert(values.end(), op.results.begin(), op.results.end());
  if (op.facts.writes.empty()) whole.rule = find_tiling_rule(a_, producers_a_, op);
  for (TensorIndex place = 0; place < values.size(); ++place) {
    if (values[place] == kNone) continue;
    const TermId term = whole.terms[place];
    const Type& type = a_.type_of(values[place]);
    const bool is_scalar = is_float(type.element) && !type.is_dynamic() && type.elements() == 1;
    if (value_in_a_.emplace(term, values[place]).second && is_scalar)
      scalars_[type_text(a_, values[place])].push_back(term);
    if (whole.rule && place < operands.size()) readers_[term].emplace_back(id, place);
  }
  if (whole.rule && whole.rule->role == Role::Fill) fills_[results[0]] = whole.rule->number;
}

TileMatcher::Pieces TileMatcher::pieces_of(TermId term) const {
  const auto found = pieces_.find(term);
  Pieces pieces = found == pieces_.end() ? Pieces() : found->second;
  if (value_in_a_.contains(term)) pieces.push_back({term});
  return pieces;
}

bool TileMatcher::is_same_op(const TileOp& tile, OpId id) const {
  const Op& op = a_.ops[id];
  const std::optional<TilingRule>& rule = wholes_[id].rule;
  if (!rule || op.name != tile.op.name || op.body != tile.op.body || !tile.op.facts.writes.empty() ||
      rule->operands != tile.rule.operands || rule->places() != tile.rule.places() ||
      rule->has_window() != tile.rule.has_window() ||
      !std::ranges::equal(op.facts.views, tile.op.facts.views) ||
      a_.values[op.results[0]].gpu != b_.values[tile.op.results[0]].gpu)
    return false;
  const auto has_attributes_of = [&](const Op& one, const Op& other) {
    return std::ranges::all_of(other.attributes, [&](const Attribute& attribute) {
      const bool is_size = is_among(rule->size_attributes, attribute.name) &&
                           is_among(tile.rule.size_attributes, attribute.name);
      const Attribute* own = one.attribute(attribute.name);
      return attribute.annotation || is_size || (own != nullptr && same_value(*own, attribute));
    });
  };
  return has_attributes_of(op, tile.op) && has_attributes_of(tile.op, op);
}

std::optional<TileMatcher::Reading> TileMatcher::read_operands(const TileOp& tile, OpId id,
                                                               TensorIndex anchor, const Piece& piece) const {
  const WholeOp& whole = wholes_[id];
  if (!whole.rule) return std::nullopt;
  const TilingRule& rule = *whole.rule;
  Reading reading{std::vector<std::vector<Part>>(rule.operands), std::vector<bool>(rule.operands)};
  std::vector<TensorIndex> scaled;
  std::vector<TensorIndex> zeros;
  for (TensorIndex place = 0; place < rule.operands; ++place) {
    const TermId term = tile.operands[place];
    const TermId wanted = whole.terms[place];
    const auto size = std::ranges::find(tile.rule.size_operands, place, &TilingRule::SizeOperand::place);
    const auto whole_size = std::ranges::find(rule.size_operands, place, &TilingRule::SizeOperand::place);
    if ((size == tile.rule.size_operands.end()) != (whole_size == rule.size_operands.end()))
      return std::nullopt;
    if (size != tile.rule.size_operands.end()) {
      if (!size->is_checked && (term != wanted || size->extent != whole_size->extent)) return std::nullopt;
      continue;
    }
    if ((rule.values[place] == kNone) != (tile.rule.values[place] == kNone)) return std::nullopt;
    const auto fill = fills_.find(term);
    const auto wanted_fill = fills_.find(wanted);
    const bool is_fill = fill != fills_.end() && wanted_fill != fills_.end() &&
                         fill->second == wanted_fill->second &&
                         std::signbit(fill->second) == std::signbit(wanted_fill->second);
    if (rule.values[place] == kNone || (is_fill && fill->second == 0)) zeros.push_back(place);
    if (place != anchor && (is_fill || rule.is_idle(place))) {
      reading.fits_any_tile[place] = true;
      continue;
    }
    if (place != anchor && term == wanted) continue;
    const Piece* found = place == anchor ? &piece : nullptr;
    if (const auto known = pieces_.find(term); found == nullptr && known != pieces_.end()) {
      const auto same = std::ranges::find(known->second, wanted, &Piece::whole);
      if (same != known->second.end()) found = &*same;
    }
    if (found == nullptr) return std::nullopt;
    reading.parts[place] = found->parts;
    if (found->unit == kNone || rule.is_idle(place)) continue;
    if (reading.unit != kNone && reading.unit != found->unit) return std::nullopt;
    reading.unit = found->unit;
    scaled.push_back(place);
  }
  const auto is_scaled_throughout = [&](const std::vector<TensorIndex>& linear) {
    return std::ranges::all_of(scaled, [&](TensorIndex place) { return is_among(linear, place); }) &&
           std::ranges::all_of(
               linear, [&](TensorIndex place) { return is_among(scaled, place) || is_among(zeros, place); });
  };
  if (!scaled.empty() && std::ranges::none_of(rule.linear, is_scaled_throughout)) return std::nullopt;
  return reading;
}

// The result has a piece for each result of the op.
std::optional<TileMatcher::Pieces> TileMatcher::match(const TileOp& tile, OpId id, TensorIndex anchor,
                                                      const Piece& piece) const {
  const WholeOp& whole = wholes_[id];
  std::optional<Reading> reading =
      is_same_op(tile, id) ? read_operands(tile, id, anchor, piece) : std::nullopt;
  if (!reading || !whole.rule) return std::nullopt;
  const TilingRule& rule = *whole.rule;
  Pieces results;
  for (TensorIndex place = rule.result(); place < rule.places(); ++place)
    results.push_back({whole.terms[place], {}, reading->unit});

  Shapes shapes = rule.shapes;
  bool has_moved_window = false;
  for (;;) {
    // Tiles of tiles are taken apart in the order of the operand with the most cuts.
    const auto place = static_cast<TensorIndex>(
        std::ranges::max_element(reading->parts, {}, &std::vector<Part>::size) - reading->parts.begin());
    if (reading->parts[place].empty()) break;
    const Part given = reading->parts[place][0];
    const Shape shape = shapes[place].value_or(Shape());
    const std::optional<Part> in_window =
        rule.has_proper_window() ? in_elements(given, shape, rule.axis) : std::nullopt;
    const Part part = in_window.value_or(given);
    const std::optional<OpCut> cut = cut_op(rule, shapes, place, part.cut);
    if (!cut || part.summed != kWhole || (!part.cut.size.is_static() && part.end != part.begin + 1))
      return std::nullopt;
    Part moved = part;
    if (cut->in_window) {
      const std::int64_t to = cut->cuts[rule.result()].value_or(Cut()).size.number;
      if (place != rule.source || !in_window || std::exchange(has_moved_window, true) ||
          !move_through_window(rule, tile.rule, part.count, to, moved))
        return std::nullopt;
    }
    for (TensorIndex each = 0; each < rule.places(); ++each) {
      const std::optional<Cut>& own = cut->cuts[each];
      Part expected = cut->in_window && own && own->size != part.cut.size ? moved : part;
      if (each >= rule.operands) expected = moved;
      expected.cut = own.value_or(Cut{cut->outer, part.cut.size});
      expected.summed = own ? kWhole : cut->factor;
      if (std::optional<Shape>& sizes = shapes[each]; own && sizes)
        sizes = tile_shape(*sizes, *own, length_of(expected));
      if (each >= rule.operands) {
        results[each - rule.operands].parts.push_back(in_lowest_terms(expected));
      } else if (own && !reading->fits_any_tile[each]) {
        if (!take_first(reading->parts[each], in_lowest_terms(expected))) return std::nullopt;
      }
    }
    if (!cut->cuts[place]) return std::nullopt;
  }

  if (rule.has_window() && !has_moved_window && rule.start != tile.rule.start) return std::nullopt;
  for (TensorIndex place = 0; place < rule.places(); ++place) {
    if (rule.values[place] == kNone) continue;
    const Type& type = a_.type_of(rule.values[place]);
    const Type& own = b_.type_of(tile.rule.values[place]);
    if (type.kind != own.kind || type.element != own.element || shapes[place] != tile.rule.shapes[place] ||
        (place >= rule.operands &&
         a_.is_on_device(rule.values[place]) != b_.is_on_device(tile.rule.values[place])))
      return std::nullopt;
  }
  return results;
}

// A random op draws in the order of memory, and a view without a rule may read strides.
bool TileMatcher::reads_another_layout(const Op& op, std::span<const TermId> operands) const {
  const bool is_odd_view =
      !op.facts.views.empty() && op.facts.writes.empty() && !find_tiling_rule(b_, producers_b_, op);
  if (op.facts.effect != Effect::Random && !is_odd_view) return false;
  const std::vector<ValueId> values = open_packs(b_, producers_b_, op);
  for (TensorIndex place = 0; place < values.size(); ++place) {
    const auto in_a = value_in_a_.find(operands[place]);
    if (values[place] != kNone && in_a != value_in_a_.end() &&
        layout_of(a_, producers_a_, in_a->second) != layout_of(b_, producers_b_, values[place]))
      return true;
  }
  return false;
}

void TileMatcher::match_op_of_b(OpId id, std::span<const TermId> operands, std::span<TermId> results) {
  const Op& op = b_.ops[id];
  if (first_relaid_ == kNone && reads_another_layout(op, operands)) first_relaid_ = id;
  if (results.empty()) return;
  if (settled_.contains(results[0])) {  // a clone
    tile_of_[id] = settled_.at(results[0]).second;
    for (TermId& result : results) result = settled_.contains(result) ? settled_.at(result).first : result;
    return;
  }
  std::vector<Pieces> found(results.size());
  if (const std::optional<TilingRule> rule = find_tiling_rule(b_, producers_b_, op)) {
    const TileOp tile{op, *rule, operands};
    if (rule->role == Role::Fill) fills_[results[0]] = rule->number;
    for (TensorIndex anchor = 0; anchor < operands.size(); ++anchor) {
      const auto pieces = pieces_.find(operands[anchor]);
      if (pieces == pieces_.end()) continue;
      for (const Piece& piece : pieces->second) {
        const auto readers = readers_.find(piece.whole);
        if (readers == readers_.end()) continue;
        for (const auto& [reader, place] : readers->second) {
          const TermId first =
              wholes_[reader].terms[std::min(operands.size(), wholes_[reader].terms.size() - 1)];
          if (place != anchor || std::ranges::count(found[0], first, &Piece::whole) > 0) continue;
          std::optional<Pieces> matched = match(tile, reader, anchor, piece);
          if (!matched) continue;
          const bool is_tile = !(*matched)[0].parts.empty() || (*matched)[0].unit != kNone;
          if (is_tile && tile_of_[id] == kNone) tile_of_[id] = reader;
          for (Slot slot = 0; slot < results.size(); ++slot) {
            if (!rule->is_idle(rule->result(slot))) found[slot].push_back(std::move((*matched)[slot]));
          }
        }
      }
    }
    // These come first, as their cuts are in the order in which B made them.
    for (Slot slot = 0; slot < results.size(); ++slot) {
      const Pieces rearranged = rearrange(tile, slot);
      found[slot].insert(found[slot].begin(), rearranged.begin(), rearranged.end());
    }
  }
  const auto is_tile = [&](TermId term) {
    return pieces_.contains(term) && !value_in_a_.contains(term) && !fills_.contains(term);
  };
  const bool has_tensor = b_.type_of(op.results[0]).is_tensor() || results.size() > 1;
  const bool yields_nothing = std::ranges::all_of(found, &Pieces::empty) && !fills_.contains(results[0]);
  if (first_stray_ == kNone && has_tensor && yields_nothing && std::ranges::any_of(operands, is_tile))
    first_stray_ = id;
  for (Slot slot = 0; slot < results.size(); ++slot) {
    const TermId whole = settle(results[slot], op.results[slot], std::move(found[slot]));
    settled_[results[slot]] = {whole, tile_of_[id]};
    results[slot] = whole;
  }
}

// Keeps the pieces, and returns the term that the value goes by.
TermId TileMatcher::settle(TermId term, ValueId value, Pieces pieces) {
  if (pieces.empty()) return term;
  const auto is_whole = [&](const Piece& piece) {
    const ValueId in_a = value_in_a_.at(piece.whole);
    return piece.parts.empty() && piece.unit == kNone && type_text(a_, in_a) == type_text(b_, value) &&
           a_.is_on_device(in_a) == b_.is_on_device(value);
  };
  // A copy of a value is also that value. Later ops of A read the copy, which has the later term.
  const Piece* whole = nullptr;
  for (const Piece& piece : pieces) {
    if (is_whole(piece) && !value_in_a_.contains(term) && (whole == nullptr || piece.whole > whole->whole))
      whole = &piece;
  }
  if (whole != nullptr) term = whole->whole;
  Pieces& known = pieces_[term];
  for (Piece& piece : pieces) {
    if (whole == nullptr || std::ranges::count(known, piece.whole, &Piece::whole) == 0)
      known.push_back(std::move(piece));
  }
  return term;
}

}  // namespace graphopt::check
