#include "frameworks/tile_cuts.hpp"

#include <fmt/format.h>

#include "support/assert.hpp"

namespace graphopt {
namespace {

std::optional<OpCut> cut_reshape(const TilingRule& rule, const std::vector<std::optional<Shape>>& shapes,
                                 TensorIndex place, const Cut& cut) {
  OpCut result{.cuts = std::vector<std::optional<Cut>>(rule.places())};
  for (TensorIndex each = 0; each < rule.places(); ++each) {
    const std::optional<Shape>& shape = shapes[each];
    if (!shape || (each != rule.source && each != rule.result() && !rule.is_idle(each))) continue;
    if (!locate(*shape, cut)) return std::nullopt;
    result.cuts[each] = cut;
  }
  return result.cuts[place] ? std::optional(std::move(result)) : std::nullopt;
}

}  // namespace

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

std::optional<Extent> joined_length(const std::vector<Extent>& lengths) {
  const std::int64_t count = std::ssize(lengths);
  const std::string end = fmt::format("+{})/{})", count - 1, count);
  for (const std::string& symbol : lengths.at(0).symbols) {
    if (!symbol.starts_with("((") || !symbol.ends_with(end)) continue;
    const Extent size = parse_extent(symbol.substr(2, symbol.size() - 2 - end.size()));
    const Extent multiple = lengths[0] / Extent{1, {symbol}};
    std::vector<Extent> parts;
    for (std::int64_t i = 0; i < count; ++i) parts.push_back(multiple * part_length(size, i, count));
    if (parts == lengths) return multiple * size;
  }
  return std::nullopt;
}

std::optional<OpCut> cut_op(const TilingRule& rule, const std::vector<std::optional<Shape>>& shapes,
                            TensorIndex place, const Cut& cut) {
  if (rule.role == TilingRule::Role::Reshape) return cut_reshape(rule, shapes, place, cut);
  const std::optional<Shape>& given = shapes[place];
  const std::optional<AxisCut> found = given ? locate(*given, cut) : std::nullopt;
  if (!given || !found || rule.factors[place][found->axis] == kWhole) return std::nullopt;
  OpCut result{std::vector<std::optional<Cut>>(rule.places()), rule.factors[place][found->axis],
               found->outer};
  result.in_window = rule.has_proper_window() && result.factor == rule.factors[rule.source][rule.axis];
  if (result.in_window && cut.size != (*given)[found->axis]) return std::nullopt;
  for (TensorIndex each = 0; each < rule.places(); ++each) {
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

}  // namespace graphopt
