#include <algorithm>
#include <cctype>

#include "ir/type.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace graphopt {
namespace {

struct Product {
  std::int64_t sign = 1;
  std::vector<std::string_view> factors;
};

bool is_name(std::string_view text) {
  const auto is_letter = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
  return !text.empty() && (text[0] < '0' || text[0] > '9') && std::ranges::all_of(text, is_letter);
}

std::vector<Product> parse(std::string_view formula) {
  std::vector<Product> products(1);
  for (std::size_t start = 0;;) {
    const std::size_t stop = formula.find_first_of("+-*", start);
    const std::string_view factor = trim(formula.substr(start, stop - start));
    if (!is_name(factor) && !parse_integer(factor)) {
      fail("dimension '{}' is not a number, ?, or a formula such as 2*n+1", formula);
    }
    products.back().factors.push_back(factor);
    if (stop == std::string_view::npos) return products;
    if (formula[stop] != '*') products.push_back({formula[stop] == '-' ? -1 : 1, {}});
    start = stop + 1;
  }
}

}  // namespace

std::vector<std::string> symbols_in(std::string_view formula) {
  std::vector<std::string> symbols;
  for (const Product& product : parse(formula)) {
    for (const std::string_view factor : product.factors) {
      if (is_name(factor)) symbols.emplace_back(factor);
    }
  }
  return symbols;
}

std::optional<std::int64_t> evaluate(std::string_view formula, const Bindings& bindings) {
  std::int64_t sum = 0;
  bool overflowed = false;
  for (const Product& product : parse(formula)) {
    std::int64_t term = product.sign;
    for (const std::string_view factor : product.factors) {
      const auto bound = bindings.find(factor);
      const auto number = bound == bindings.end() ? parse_integer(factor) : bound->second;
      if (!number) return std::nullopt;
      overflowed |= __builtin_mul_overflow(term, *number, &term);
    }
    overflowed |= __builtin_add_overflow(sum, term, &sum);
  }
  if (overflowed || sum < 0)
    fail("dimension '{}' is {} at the given sizes", formula, overflowed ? "too large" : "negative");
  return sum;
}

}  // namespace graphopt
