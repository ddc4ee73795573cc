#include "ir/polynomial.hpp"

#include <algorithm>

namespace graphopt {

Polynomial& Polynomial::operator+=(const Polynomial& other) {
  for (const auto& [monomial, coefficient] : other.terms_) terms_[monomial] += coefficient;
  return *this;
}

Polynomial operator*(const Polynomial& a, const Polynomial& b) {
  Polynomial product;
  for (const auto& [left, x] : a.terms_) {
    for (const auto& [right, y] : b.terms_) {
      Polynomial::Monomial both;
      std::ranges::merge(left, right, std::back_inserter(both));
      if (x * y != 0) product.terms_[both] += x * y;
    }
  }
  return product;
}

double Polynomial::at(const Bindings& bindings) const {
  double sum = 0;
  for (const auto& [monomial, coefficient] : terms_) {
    double term = coefficient;
    for (const std::string& symbol : monomial) {
      if (const auto size = bindings.find(symbol); size != bindings.end())
        term *= static_cast<double>(size->second);
    }
    sum += term;
  }
  return sum;
}

Polynomial length_formula(const Program& program, ValueId value, std::size_t axis) {
  const std::vector<std::string>& symbols = program.type_of(value).symbols;
  if (axis < symbols.size() && !symbols[axis].empty()) return upper_bound_of(symbols[axis]);
  const std::int64_t length = program.sized_type_of(value).dims[axis];
  return length == kDynamic ? 1 : static_cast<double>(length);
}

Polynomial elements_formula(const Program& program, ValueId value, std::size_t first) {
  Polynomial product = 1;
  for (std::size_t axis = first; axis < program.type_of(value).dims.size(); ++axis)
    product = product * length_formula(program, value, axis);
  return product;
}

}  // namespace graphopt
