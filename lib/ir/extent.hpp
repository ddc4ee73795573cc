#pragma once

#include "ir/type.hpp"

namespace graphopt {

/// The length of an axis, as a product that can be taken apart: `4*n` is 4 rows of `n`.
struct Extent {
  std::int64_t number = 1;
  std::vector<std::string> symbols;  ///< Sorted. Each is a name, or a formula in parentheses.

  bool operator==(const Extent&) const = default;
  [[nodiscard]] bool is_static() const { return symbols.empty(); }
  [[nodiscard]] bool is_one() const { return number == 1 && is_static(); }
  [[nodiscard]] bool divides(const Extent& other) const;
  [[nodiscard]] std::string formula() const;
};

/// Splits a product at its top level. Any other formula is one symbol.
Extent parse_extent(const std::string& formula);

/// A symbol as a name less a number, as in `(n-1)`. Any other symbol is itself less 0.
struct Shortened {
  explicit Shortened(const std::string& symbol);
  [[nodiscard]] std::string symbol() const;

  std::string name;
  std::int64_t by = 0;
};

Extent operator*(const Extent& a, const Extent& b);

/// `b` must divide `a`.
Extent operator/(const Extent& a, const Extent& b);

using Shape = std::vector<Extent>;

/// Nothing if the type is no tensor, is empty, or has a dynamic dimension without a name.
std::optional<Shape> shape_of(const Type& type);
Type tensor_type(Element element, const Shape& shape);

/// The product of the axes before `end`.
Extent extent_before(const Shape& shape, std::size_t end);

}  // namespace graphopt
