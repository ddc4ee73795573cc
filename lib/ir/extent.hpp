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
