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

Polynomial length_formula(const Type& sized, std::size_t axis) {
  if (axis < sized.symbols.size() && !sized.symbols[axis].empty()) return upper_bound_of(sized.symbols[axis]);
  return sized.dims[axis] == kDynamic ? 1 : static_cast<double>(sized.dims[axis]);
}

Polynomial elements_formula(const Type& sized, std::size_t first) {
  Polynomial product = 1;
  for (std::size_t axis = first; axis < sized.dims.size(); ++axis)
    product = product * length_formula(sized, axis);
  return product;
}

}  // namespace graphopt
