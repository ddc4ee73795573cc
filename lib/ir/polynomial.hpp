#pragma once

// Sizes as functions of the named dynamic dimensions.

#include "ir/program.hpp"

namespace graphopt {

class Polynomial {
 public:
  using Monomial = std::vector<std::string>;  ///< Sorted symbols; none for the constant term.

  Polynomial(double constant = 0) : terms_{{{}, constant}} {}  // NOLINT(google-explicit-constructor)
  explicit Polynomial(std::string symbol) : terms_{{{std::move(symbol)}, 1}} {}

  Polynomial& operator+=(const Polynomial& other);
  friend Polynomial operator+(Polynomial a, const Polynomial& b) { return a += b; }
  friend Polynomial operator-(const Polynomial& a, const Polynomial& b) { return a + b * -1; }
  friend Polynomial operator*(const Polynomial& a, const Polynomial& b);

  /// An unbound symbol counts as 1.
  [[nodiscard]] double at(const Bindings& bindings) const;
  [[nodiscard]] const std::map<Monomial, double>& terms() const { return terms_; }

 private:
  std::map<Monomial, double> terms_;
};

/// At least the formula of a dimension. It is more only where that rounds down.
Polynomial upper_bound_of(std::string_view formula);

/// At least the length of an axis of a sized type. One that is dynamic and has no name counts at its bound
/// size.
Polynomial length_formula(const Type& sized, std::size_t axis);

/// At least the elements in the axes from `first` on.
Polynomial elements_formula(const Type& sized, std::size_t first = 0);

}  // namespace graphopt
