#pragma once

// A length, or a number that lengths are computed from, as shape inference knows it.

#include <optional>

#include "ir/extent.hpp"
#include "ir/polynomial.hpp"

namespace graphopt {

/// A formula of the inputs' dimensions, with the least and the most that it can be at their bound sizes.
///
/// The two differ if it depends on data. What no formula can spell gets a symbol of its own, so that it still
/// cancels with itself.
class Size {
 public:
  Size(double number)
      : formula_(number), low_(number), high_(number) {}  // NOLINT(google-explicit-constructor)

  /// An input's dimension. `bound` is kDynamic if it is unbound.
  static Size named(const std::string& name, std::int64_t bound);
  static Size between(double low, double high);
  static Size unknown();

  [[nodiscard]] double low() const { return low_; }
  [[nodiscard]] double high() const { return high_; }
  [[nodiscard]] bool is_exact() const { return low_ == high_; }
  [[nodiscard]] bool is_unknown() const;

  /// Whether it is that number at any sizes of the inputs.
  [[nodiscard]] bool is_always(double number) const;
  [[nodiscard]] bool is_same_as(const Size& other) const { return (*this - other).is_always(0); }

  /// In the notation of `Type::symbols`. Empty if it has none.
  [[nodiscard]] std::string formula() const;

  /// The same as a product, with what all terms share taken out.
  [[nodiscard]] std::optional<Extent> extent() const;

  /// The same size, by another formula that the caller knows to be equal.
  [[nodiscard]] Size spelt_as(const Extent& equal) const;

  friend Size operator+(const Size& a, const Size& b);
  friend Size operator-(const Size& a, const Size& b) { return a + b * -1; }
  friend Size operator*(const Size& a, const Size& b);
  friend Size floor_divide(const Size& a, const Size& b);
  friend Size minimum(const Size& a, const Size& b);
  friend Size broadcast(const Size& a, const Size& b);

  /// The result of a function that never falls as its argument rises, such as rounding.
  [[nodiscard]] Size through(double (*function)(double)) const;

 private:
  Size(Polynomial formula, double low, double high);
  [[nodiscard]] bool is_constant() const;

  Polynomial formula_;
  double low_;
  double high_;
};

using Sizes = std::vector<Size>;

Size floor_divide(const Size& a, const Size& b);
Size ceil_divide(const Size& a, const Size& b);
Size minimum(const Size& a, const Size& b);
Size maximum(const Size& a, const Size& b);

/// What is either of them, as the result of a branch is.
Size either(const Size& a, const Size& b);

/// Of two lengths that are equal, or of which one is 1.
Size broadcast(const Size& a, const Size& b);
Sizes broadcast(Sizes a, Sizes b);
Size product(const Sizes& sizes);

}  // namespace graphopt
