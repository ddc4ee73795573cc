// What the ops that make and join tiles do to pieces.

#include <numeric>

#include "check/numbering.hpp"
#include "check/tiles/tiles.hpp"

namespace graphopt::check {
namespace {

/// Bounds the work on a long chain of reshapes, each of which is a piece of all before it.
constexpr std::size_t kMostPieces = 24;

/// `second` follows `first` with no gap and no overlap.
std::optional<Part> merged(Part first, const Part& second) {
  const bool is_static = first.cut.size.is_static() && second.cut.size.is_static();
  if (first.summed != second.summed || first.cut.outer != second.cut.outer) return std::nullopt;
  if (!is_static && (first.cut.size != second.cut.size || first.count != second.count)) return std::nullopt;
  const std::int64_t count = std::lcm(first.count, second.count);  // both divide the same number of elements
  if (first.end * (count / first.count) != second.begin * (count / second.count)) return std::nullopt;
  first.begin *= count / first.count;
  first.end = second.end * (count / second.count);
  first.count = count;
  if (is_static) first.cut.size = {count};
  return in_lowest_terms(first);
}

/// The orders of `parts` that move one of them to the end.
std::vector<std::vector<Part>> with_each_last(const std::vector<Part>& parts) {
  std::vector<std::vector<Part>> orders;
  for (std::size_t from = parts.size(); from-- > 0;) {
    std::vector<Part> moved = parts;
    std::size_t at = from;
    while (at + 1 < moved.size() && commute(moved[at], moved[at + 1])) ++at;
    if (at + 1 == moved.size()) orders.push_back(std::move(moved));
  }
  return orders;
}

/// Two pieces of one value that differ only in one part each, which are neighbours. The merged part comes
/// last.
std::optional<Piece> merged(const Piece& first, const Piece& second) {
  if (first.whole != second.whole || first.unit != second.unit || first.parts.size() != second.parts.size())
    return std::nullopt;
  for (std::vector<Part>& own : with_each_last(first.parts)) {
    for (const std::vector<Part>& other : with_each_last(second.parts)) {
      const std::optional<Part> both = merged(own.back(), other.back());
      if (!both || !std::equal(own.begin(), own.end() - 1, other.begin(), is_same)) continue;
      own.back() = *both;
      return Piece{first.whole, std::move(own), first.unit};
    }
  }
  return std::nullopt;
}

/// Drops a last part that covers its whole cut.
Piece completed(Piece piece) {
  if (piece.parts.back().begin == 0 && piece.parts.back().end == piece.parts.back().count)
    piece.parts.pop_back();
  return piece;
}

bool has_checked_sizes(const TilingRule& rule) {
  return std::ranges::all_of(rule.size_operands, &TilingRule::SizeOperand::is_checked);
}

}  // namespace

Part in_lowest_terms(Part part) {
  if (!part.cut.size.is_static()) return part;
  const std::int64_t common = std::gcd(part.count, std::gcd(part.begin, part.end));
  part.count /= common;
  part.begin /= common;
  part.end /= common;
  part.cut.size = {part.count};
  return part;
}

bool is_same(const Part& a, const Part& b) {
  return a.cut == b.cut && a.count == b.count && a.begin == b.begin && a.end == b.end && a.summed == b.summed;
}

Extent length_of(const Part& part) {
  return part.cut.size.is_static() ? Extent{part.end - part.begin}
                                   : part_length(part.cut.size, part.begin, part.count);
}

bool commute(Part& first, Part& second) {
  if (first.summed == second.summed) {  // both count the elements of one tensor, or of one factor
    if ((second.cut.outer * second.cut.size).divides(first.cut.outer)) {
      first.cut.outer = first.cut.outer / second.cut.size * length_of(second);
    } else if ((first.cut.outer * length_of(first)).divides(second.cut.outer)) {
      second.cut.outer = second.cut.outer / length_of(first) * first.cut.size;
    } else {
      return false;
    }
  }
  std::swap(first, second);
  return true;
}

TileMatcher::Pieces TileMatcher::rearrange(const TileOp& tile, Slot slot) const {
  using Role = TilingRule::Role;
  const TilingRule& rule = tile.rule;
  const Type& type = b_.type_of(tile.op.results[slot]);
  const std::optional<Shape>& shape = rule.shapes[rule.result(slot)];
  if (!shape || rule.role == Role::Other || rule.role == Role::Unslice) return {};
  if (rule.role == Role::Concatenate) return concatenate(tile);
  if (rule.role == Role::Add || rule.role == Role::Multiply) return combine(tile);
  Pieces pieces;
  if (rule.role == Role::Fill) {  // 1 is any scalar, divided by itself
    const auto scalars = scalars_.find(type_text(b_, tile.op.results[0]));
    if (rule.number != 1 || scalars == scalars_.end()) return {};
    for (const TermId scalar : scalars->second) {
      if (!fills_.contains(scalar)) pieces.push_back({scalar, {}, scalar});
    }
    return pieces;
  }

  const Shape from = rule.shapes[rule.source].value_or(Shape());
  const bool keeps_element = b_.type_of(rule.values[rule.source]).element == type.element;
  pieces = pieces_of(tile.operands[rule.source]);
  if (pieces.size() > kMostPieces) pieces.erase(pieces.begin(), pieces.end() - kMostPieces);
  if (rule.role == Role::Convert) {
    // A piece may be held in more bits than its whole, and never in fewer.
    std::erase_if(pieces, [&](const Piece& piece) {
      const Element own = a_.type_of(value_in_a_.at(piece.whole)).element;
      return type.element != own &&
             !(is_float(own) && is_float(type.element) && bytes_of(type.element) > bytes_of(own));
    });
    return from == *shape ? pieces : Pieces();
  }
  if (!keeps_element) return {};
  if (rule.role == Role::Reshape) return has_checked_sizes(rule) ? pieces : Pieces();

  const Extent& size = from.at(rule.axis);
  const auto count = static_cast<std::int64_t>(tile.op.results.size());
  Part part{{extent_before(from, rule.axis), size}, count, slot, slot + 1};
  Shape expected = from;
  if (rule.role == Role::Split) {
    if (size.is_static()) return {};
    expected[rule.axis] = part_length(size, slot, count);
  } else {
    expected[rule.axis] = shape->at(rule.axis);
    part = in_lowest_terms({part.cut, size.number, rule.start, rule.start + expected[rule.axis].number});
  }
  if (expected != *shape) return {};
  for (Piece& piece : pieces) {
    piece.parts.push_back(part);
    piece = completed(std::move(piece));
  }
  return pieces;
}

TileMatcher::Pieces TileMatcher::concatenate(const TileOp& tile) const {
  const TilingRule& rule = tile.rule;
  const Shape shape = rule.shapes[rule.result()].value_or(Shape());
  const Element element = b_.type_of(tile.op.results[0]).element;
  const auto parts = static_cast<TensorIndex>(rule.linear.at(0).size());
  Pieces joined;
  for (Piece piece : pieces_of(tile.operands[0])) {
    bool holds = !piece.parts.empty();
    for (TensorIndex place = 1; holds && place < parts; ++place) {
      holds = std::ranges::any_of(pieces_of(tile.operands[place]), [&](const Piece& next) {
        const std::optional<Piece> both = merged(piece, next);
        if (both) piece = *both;
        return both.has_value();
      });
    }
    // With the same axes before it, each operand's share of the axis is its share of the cut.
    holds = holds && piece.parts.back().summed == kWhole &&
            piece.parts.back().cut.outer == extent_before(shape, rule.axis);
    for (TensorIndex place = 0; holds && place < parts; ++place) {
      Shape other = rule.shapes[place].value_or(Shape());
      holds = other.size() == shape.size() && b_.type_of(rule.values[place]).element == element;
      if (holds) other[rule.axis] = shape[rule.axis];
      holds = holds && other == shape;
    }
    if (holds) joined.push_back(completed(std::move(piece)));
  }
  return joined;
}

TileMatcher::Pieces TileMatcher::combine(const TileOp& tile) const {
  const TilingRule& rule = tile.rule;
  const Element element = b_.type_of(tile.op.results[0]).element;
  Pieces combined;
  for (const TensorIndex place : {0U, 1U}) {
    const TensorIndex other = 1 - place;
    if (rule.shapes[place] != rule.shapes[rule.result()] || !pieces_.contains(tile.operands[place]) ||
        bytes_of(element) < bytes_of(b_.type_of(rule.values[place]).element))
      continue;
    const Pieces others = pieces_of(tile.operands[other]);
    for (const Piece& piece : pieces_.at(tile.operands[place])) {
      for (const Piece& second : others) {
        if (rule.role == TilingRule::Role::Multiply) {
          if (second.whole == piece.unit && second.parts.empty() && second.unit == kNone)
            combined.push_back({piece.whole, piece.parts});
        } else if (const std::optional<Piece> sum = merged(piece, second)) {
          if (sum->parts.back().summed != kWhole && rule.shapes[other] == rule.shapes[place])
            combined.push_back(completed(*sum));
        }
      }
    }
  }
  return combined;
}

}  // namespace graphopt::check
