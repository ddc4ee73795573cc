#include <algorithm>
#include <cctype>

#include "ir/polynomial.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace graphopt {
namespace {

/// Computes with the sizes that names are bound to, and lists the names on the way.
struct Exactly {
  using Number = std::int64_t;

  static Number constant(std::int64_t number) { return number; }
  Number named(std::string_view name) {
    symbols.emplace_back(name);
    const auto bound = bindings.find(name);
    is_bound &= bound != bindings.end();
    return is_bound ? bound->second : 0;
  }
  void add(Number& total, Number term) { overflowed |= __builtin_add_overflow(total, term, &total); }
  void subtract(Number& total, Number term) { overflowed |= __builtin_sub_overflow(total, term, &total); }
  void multiply(Number& total, Number factor) { overflowed |= __builtin_mul_overflow(total, factor, &total); }
  static void divide(Number& total, std::int64_t by) { total = total / by - (total % by < 0 ? 1 : 0); }

  const Bindings& bindings;
  std::vector<std::string> symbols;
  bool is_bound = true;
  bool overflowed = false;
};

/// Computes with a polynomial on each side of a value. They differ where it was rounded down.
struct WithinBounds {
  struct Number {
    Polynomial low;
    Polynomial high;
  };

  static Number constant(std::int64_t number) {
    return {static_cast<double>(number), static_cast<double>(number)};
  }
  static Number named(std::string_view name) {
    return {Polynomial(std::string(name)), Polynomial(std::string(name))};
  }
  static void add(Number& total, const Number& term) {
    total = {total.low + term.low, total.high + term.high};
  }
  static void subtract(Number& total, const Number& term) {
    total = {total.low - term.high, total.high - term.low};
  }
  static void multiply(Number& total, const Number& factor) {
    total = {total.low * factor.low, total.high * factor.high};
  }
  static void divide(Number& total, std::int64_t by) {
    const auto divisor = static_cast<double>(by);
    total = {(total.low - (divisor - 1)) * (1 / divisor), total.high * (1 / divisor)};
  }
};

/// Evaluates by recursive descent.
template <typename Arithmetic>
class FormulaReader {
 public:
  using Number = typename Arithmetic::Number;  // NOLINT(readability-redundant-typename): for clang 14

  FormulaReader(std::string_view formula, Arithmetic& arithmetic)
      : formula_(formula), rest_(formula), arithmetic_(arithmetic) {}

  Number read() && {
    Number value = sum(0);
    if (!rest_.empty()) reject();
    return value;
  }

 private:
  [[noreturn]] void reject() const {
    fail("dimension '{}' is not a number, ?, or a formula such as 2*n+1", formula_);
  }

  bool take(char sign) {
    rest_ = trim(rest_);
    if (!rest_.starts_with(sign)) return false;
    rest_.remove_prefix(1);
    return true;
  }

  Number sum(int depth) {
    for (Number total = product(depth);;) {
      if (take('+')) {
        arithmetic_.add(total, product(depth));
      } else if (take('-')) {
        arithmetic_.subtract(total, product(depth));
      } else {
        return total;
      }
    }
  }

  Number product(int depth) {
    for (Number total = factor(depth);;) {
      if (take('*')) {
        arithmetic_.multiply(total, factor(depth));
      } else if (take('/')) {
        const std::int64_t divisor = parse_integer(word()).value_or(0);
        if (divisor == 0) reject();
        arithmetic_.divide(total, divisor);
      } else {
        return total;
      }
    }
  }

  Number factor(int depth) {
    constexpr int kDeepest = 32;
    if (depth < kDeepest && take('(')) {
      Number inner = sum(depth + 1);
      if (!take(')')) reject();
      return inner;
    }
    const std::string_view text = word();
    if (const auto number = parse_integer(text)) return arithmetic_.constant(*number);
    if (!is_dimension_name(text)) reject();
    return arithmetic_.named(text);
  }

  std::string_view word() {
    const std::string_view text = rest_.substr(0, rest_.find_first_of("+-*/()"));
    rest_.remove_prefix(text.size());
    return trim(text);
  }

  std::string_view formula_;
  std::string_view rest_;
  Arithmetic& arithmetic_;
};

}  // namespace

bool is_dimension_name(std::string_view text) {
  const auto is_letter = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c == '.'; };
  return !text.empty() && (text[0] < '.' || text[0] > '9') && std::ranges::all_of(text, is_letter);
}

std::vector<std::string> symbols_in(std::string_view formula) {
  const Bindings none;
  Exactly exactly{none};
  FormulaReader(formula, exactly).read();
  return std::move(exactly.symbols);
}

std::optional<std::int64_t> evaluate(std::string_view formula, const Bindings& bindings) {
  Exactly exactly{bindings};
  const std::int64_t value = FormulaReader(formula, exactly).read();
  if (!exactly.is_bound) return std::nullopt;
  if (exactly.overflowed || value < 0)
    fail("dimension '{}' is {} at the given sizes", formula, exactly.overflowed ? "too large" : "negative");
  return value;
}

Polynomial upper_bound_of(std::string_view formula) {
  WithinBounds bounds;
  return FormulaReader(formula, bounds).read().high;
}

}  // namespace graphopt
