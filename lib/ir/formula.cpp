#include <algorithm>
#include <cctype>

#include "ir/type.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace graphopt {
namespace {

bool is_name(std::string_view text) {
  const auto is_letter = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
  return !text.empty() && (text[0] < '0' || text[0] > '9') && std::ranges::all_of(text, is_letter);
}

/// Evaluates by recursive descent, and lists the names on the way.
class FormulaReader {
 public:
  FormulaReader(std::string_view formula, const Bindings& bindings)
      : formula_(formula), rest_(formula), bindings_(bindings) {
    value = sum(0);
    if (!rest_.empty()) reject();
  }

  std::int64_t value = 0;
  std::vector<std::string> symbols;
  bool is_bound = true;
  bool overflowed = false;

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

  std::int64_t sum(int depth) {
    for (std::int64_t total = product(depth);;) {
      if (take('+')) {
        overflowed |= __builtin_add_overflow(total, product(depth), &total);
      } else if (take('-')) {
        overflowed |= __builtin_sub_overflow(total, product(depth), &total);
      } else {
        return total;
      }
    }
  }

  std::int64_t product(int depth) {
    for (std::int64_t total = factor(depth);;) {
      if (take('*')) {
        overflowed |= __builtin_mul_overflow(total, factor(depth), &total);
      } else if (take('/')) {
        const std::int64_t divisor = parse_integer(word()).value_or(0);
        if (divisor == 0) reject();
        total = total / divisor - (total % divisor < 0 ? 1 : 0);
      } else {
        return total;
      }
    }
  }

  std::int64_t factor(int depth) {
    constexpr int kDeepest = 32;
    if (depth < kDeepest && take('(')) {
      const std::int64_t inner = sum(depth + 1);
      if (!take(')')) reject();
      return inner;
    }
    const std::string_view text = word();
    if (const auto number = parse_integer(text)) return *number;
    if (!is_name(text)) reject();
    symbols.emplace_back(text);
    const auto bound = bindings_.find(text);
    is_bound &= bound != bindings_.end();
    return is_bound ? bound->second : 0;
  }

  std::string_view word() {
    const std::string_view text = rest_.substr(0, rest_.find_first_of("+-*/()"));
    rest_.remove_prefix(text.size());
    return trim(text);
  }

  std::string_view formula_;
  std::string_view rest_;
  const Bindings& bindings_;
};

}  // namespace

std::vector<std::string> symbols_in(std::string_view formula) { return FormulaReader(formula, {}).symbols; }

std::optional<std::int64_t> evaluate(std::string_view formula, const Bindings& bindings) {
  const FormulaReader reader(formula, bindings);
  if (!reader.is_bound) return std::nullopt;
  if (reader.overflowed || reader.value < 0)
    fail("dimension '{}' is {} at the given sizes", formula, reader.overflowed ? "too large" : "negative");
  return reader.value;
}

}  // namespace graphopt
