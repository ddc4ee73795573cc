#include "ir/extent.hpp"

#include <algorithm>

#include "support/text.hpp"

namespace graphopt {

Extent parse_extent(const std::string& formula) {
  Extent whole{1, {"(" + formula + ")"}};
  Extent extent;
  int depth = 0;
  for (std::size_t start = 0, at = 0; at <= formula.size(); ++at) {
    const char sign = at < formula.size() ? formula[at] : '*';
    depth += (sign == '(' ? 1 : 0) - (sign == ')' ? 1 : 0);
    if (depth > 0) continue;
    if (sign == '+' || sign == '-' || sign == '/') return whole;
    if (sign != '*') continue;
    const std::string_view factor = trim(std::string_view(formula).substr(start, at - start));
    const auto number = parse_integer(factor);
    if (!number) extent.symbols.emplace_back(factor);
    if (number && __builtin_mul_overflow(extent.number, *number, &extent.number)) return whole;
    start = at + 1;
  }
  std::ranges::sort(extent.symbols);
  return extent;
}

Shortened::Shortened(const std::string& symbol) : name(symbol) {
  const std::size_t sign = symbol.find('-');
  if (!symbol.starts_with('(') || !symbol.ends_with(')') || sign == std::string::npos) return;
  const std::string front = symbol.substr(1, sign - 1);
  const auto number = parse_integer(std::string_view(symbol).substr(sign + 1, symbol.size() - sign - 2));
  if (number && is_dimension_name(front)) std::tie(name, by) = std::pair(front, *number);
}

std::string Shortened::symbol() const { return by == 0 ? name : fmt::format("({}-{})", name, by); }

bool Extent::divides(const Extent& other) const {
  return other.number % number == 0 && std::ranges::includes(other.symbols, symbols);
}

std::string Extent::formula() const {
  if (is_static()) return std::to_string(number);
  return (number == 1 ? "" : std::to_string(number) + "*") + join(symbols, "*");
}

Extent operator*(const Extent& a, const Extent& b) {
  Extent product{a.number * b.number};
  std::ranges::merge(a.symbols, b.symbols, std::back_inserter(product.symbols));
  return product;
}

Extent operator/(const Extent& a, const Extent& b) {
  Extent quotient{a.number / b.number};
  std::ranges::set_difference(a.symbols, b.symbols, std::back_inserter(quotient.symbols));
  return quotient;
}

std::optional<Shape> shape_of(const Type& type) {
  if (!type.is_tensor()) return std::nullopt;
  Shape shape;
  shape.reserve(type.dims.size());
  std::int64_t elements = 1;
  for (std::size_t axis = 0; axis < type.dims.size(); ++axis) {
    const bool is_dynamic = type.dims[axis] == kDynamic;
    if (is_dynamic && (type.symbols.empty() || type.symbols[axis].empty())) return std::nullopt;
    shape.push_back(is_dynamic ? parse_extent(type.symbols[axis]) : Extent{type.dims[axis]});
    if (shape.back().number == 0 || shape.back().number > kMostBytes / elements) return std::nullopt;
    elements *= shape.back().number;
  }
  return shape;
}

Type tensor_type(Element element, const Shape& shape) {
  Type type = Type::tensor(element, {});
  for (const Extent& extent : shape) {
    type.dims.push_back(extent.is_static() ? extent.number : kDynamic);
    type.symbols.push_back(extent.is_static() ? "" : extent.formula());
  }
  if (!type.is_dynamic()) type.symbols.clear();
  return type;
}

Extent extent_before(const Shape& shape, std::size_t end) {
  Extent product;
  for (std::size_t axis = 0; axis < end; ++axis) product = product * shape[axis];
  return product;
}

}  // namespace graphopt
