#include "ir/size.hpp"

#include <atomic>
#include <cmath>
#include <limits>
#include <numeric>

#include "support/text.hpp"

namespace graphopt {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr std::size_t kMostTerms = 32;
constexpr std::size_t kLongestFormula = 180;

// The symbols of what no formula can spell start with one of these.
constexpr char kUnnamed = '?';
constexpr char kMayBeNegative = '!';

Polynomial new_symbol(double low) {
  static std::atomic<std::uint64_t> count;
  return Polynomial(fmt::format("{}{}", low < 0 ? kMayBeNegative : kUnnamed, count++));
}

/// Zero times no bound is zero.
double times(double a, double b) { return a == 0 || b == 0 ? 0 : a * b; }

bool is_whole(double number) { return std::abs(number) < 0x1p53 && number == std::floor(number); }

std::string spell(const Polynomial& formula) {
  std::string added;
  std::string subtracted;
  for (const auto& [symbols, coefficient] : formula.terms()) {
    if (coefficient == 0) continue;
    if (!is_whole(coefficient)) return {};
    std::vector<std::string> factors = symbols;
    if (std::abs(coefficient) != 1 || factors.empty())
      factors.insert(factors.begin(), fmt::format("{:.0f}", std::abs(coefficient)));
    (coefficient > 0 ? added += '+' : subtracted += '-') += join(factors, "*");
  }
  const std::string text = (added.empty() ? "0" : added.substr(1)) + subtracted;
  const bool is_named =
      text.find(kUnnamed) == std::string::npos && text.find(kMayBeNegative) == std::string::npos;
  return is_named && text.size() <= kLongestFormula ? text : "";
}

/// Whether it never falls as a symbol rises.
bool grows(const Polynomial& formula) {
  return std::ranges::all_of(formula.terms(), [](const auto& term) {
    const auto is_signed = [](const std::string& symbol) { return symbol[0] == kMayBeNegative; };
    return term.first.empty() || term.second == 0 ||
           (term.second > 0 && std::ranges::none_of(term.first, is_signed));
  });
}

/// The quotient, rounded down, if `divisor` is one term that divides all terms but a constant one.
std::optional<Polynomial> divide_terms(const Polynomial& formula, const Polynomial& divisor) {
  const auto is_present = [](const auto& term) { return term.second != 0; };
  if (std::ranges::count_if(divisor.terms(), is_present) != 1) return std::nullopt;
  const auto& [factors, number] = *std::ranges::find_if(divisor.terms(), is_present);
  Polynomial quotient;
  for (const auto& [symbols, coefficient] : formula.terms()) {
    if (coefficient == 0) continue;
    const bool may_round = symbols.empty() && factors.empty();
    if (!std::ranges::includes(symbols, factors) || !(may_round || is_whole(coefficient / number)))
      return std::nullopt;
    Polynomial::Monomial rest;
    std::ranges::set_difference(symbols, factors, std::back_inserter(rest));
    Polynomial term = std::floor(coefficient / number);
    for (const std::string& symbol : rest) term = term * Polynomial(symbol);
    quotient += term;
  }
  return quotient;
}

}  // namespace

Size::Size(Polynomial formula, double low, double high)
    : formula_(std::move(formula)),
      low_(std::isnan(low) ? -kInfinity : low),
      high_(std::isnan(high) ? kInfinity : high) {
  if (is_constant() && std::isfinite(formula_.at({}))) {
    *this = formula_.at({});
  } else if (is_constant() || formula_.terms().size() > kMostTerms ||
             formula_.terms().rbegin()->first.size() > kMostTerms) {
    formula_ = new_symbol(low_);
  }
}

Size Size::named(const std::string& name, std::int64_t bound) {
  const double low = bound == kDynamic ? 1 : static_cast<double>(bound);
  const double high = bound == kDynamic ? kInfinity : low;
  return is_dimension_name(name) ? Size(Polynomial(name), low, high) : between(low, high);
}

Size Size::between(double low, double high) { return {new_symbol(low), low, high}; }

Size Size::unknown() { return between(-kInfinity, kInfinity); }

bool Size::is_unknown() const { return low_ == -kInfinity && high_ == kInfinity; }

bool Size::is_constant() const {
  return std::ranges::all_of(formula_.terms(),
                             [](const auto& term) { return term.first.empty() || term.second == 0; });
}

bool Size::is_always(double number) const { return is_constant() && low_ == number; }

std::string Size::formula() const { return spell(formula_); }

std::optional<Extent> Size::extent() const {
  if (formula().empty()) return std::nullopt;
  std::optional<Extent> common;
  for (const auto& [symbols, coefficient] : formula_.terms()) {
    if (coefficient == 0) continue;
    Extent shared{std::gcd(common ? common->number : 0, static_cast<std::int64_t>(coefficient))};
    std::ranges::set_intersection(common ? common->symbols : symbols, symbols,
                                  std::back_inserter(shared.symbols));
    common = std::move(shared);
  }
  if (!common) return Extent{0};
  const std::optional<Polynomial> rest = divide_terms(formula_, spelt_as(*common).formula_);
  return rest ? *common * parse_extent(spell(*rest)) : parse_extent(formula());
}

Size Size::spelt_as(const Extent& equal) const {
  Polynomial formula = static_cast<double>(equal.number);
  for (const std::string& symbol : equal.symbols) {
    const Shortened factor(symbol);
    formula = formula * (Polynomial(factor.name) + static_cast<double>(-factor.by));
  }
  return {std::move(formula), low_, high_};
}

Size Size::through(double (*function)(double)) const {
  if (is_constant()) return std::isfinite(function(low_)) ? Size(function(low_)) : unknown();
  return between(function(low_), function(high_));
}

Size operator+(const Size& a, const Size& b) {
  return {a.formula_ + b.formula_, a.low_ + b.low_, a.high_ + b.high_};
}

Size operator*(const Size& a, const Size& b) {
  const auto [low, high] = std::minmax(
      {times(a.low_, b.low_), times(a.low_, b.high_), times(a.high_, b.low_), times(a.high_, b.high_)});
  return {a.formula_ * b.formula_, low, high};
}

Size floor_divide(const Size& a, const Size& b) {
  if (b.high_ < 0) return floor_divide(a * -1, b * -1);
  if (b.low_ < 0 || b.high_ == 0) return Size::unknown();
  const double least = b.low_ == 0 ? 1 : b.low_;
  const double low = std::floor(a.low_ / (a.low_ < 0 ? least : b.high_));
  const double high = std::floor(a.high_ / (a.high_ < 0 ? b.high_ : least));
  if (const auto quotient = divide_terms(a.formula_, b.formula_)) {
    // Lengths that depend on data have cancelled, and the rest is largest where all of them are.
    const bool cancels = !b.is_exact() && std::isfinite(b.high_) && grows(*quotient);
    return {*quotient, low, cancels ? std::floor(a.high_ / b.high_) : high};
  }
  const std::string dividend = a.formula();
  if (dividend.empty() || !b.is_constant() || !is_whole(b.low_)) return Size::between(low, high);
  return {Polynomial(fmt::format("(({})/{:.0f})", dividend, b.low_)), low, high};
}

Size ceil_divide(const Size& a, const Size& b) { return floor_divide(a + b - 1, b); }

// A formula is kept if it stays the smaller one as the inputs grow. Slices end at a huge number for "all".
Size minimum(const Size& a, const Size& b) {
  for (const auto& [first, second] : {std::pair(&a, &b), std::pair(&b, &a)}) {
    const Size excess = *second - *first;
    const bool is_open_end =
        second->is_constant() && second->low_ >= std::numeric_limits<std::int32_t>::max();
    if ((excess.low_ >= 0 && grows(excess.formula_)) ||
        (is_open_end && (excess.low_ >= 0 || first->high_ == kInfinity)))
      return *first;
  }
  return Size::between(std::min(a.low_, b.low_), std::min(a.high_, b.high_));
}

Size maximum(const Size& a, const Size& b) {
  const Size least = minimum(a, b);
  if (least.is_same_as(a)) return b;
  return least.is_same_as(b) ? a : Size::between(std::max(a.low(), b.low()), std::max(a.high(), b.high()));
}

Size either(const Size& a, const Size& b) {
  return a.is_same_as(b) ? a : Size::between(std::min(a.low(), b.low()), std::max(a.high(), b.high()));
}

Size broadcast(const Size& a, const Size& b) {
  if (a.is_always(1) || (b.is_constant() && b.low_ != 1)) return b;
  if (b.is_always(1) || a.is_constant() || a.is_same_as(b)) return a;
  // One that cannot be 1 is the result, however little is known of the other.
  const auto merit = [](const Size& size) {
    return std::tuple(size.low_ > 1 || size.high_ == 0, size.is_exact(), !size.formula().empty());
  };
  const Size& better = merit(b) > merit(a) ? b : a;
  if (std::get<0>(merit(better)) || (a.is_exact() && b.is_exact())) return better;
  return Size::between(std::min(a.low_, b.low_), std::max(a.high_, b.high_));
}

Sizes broadcast(Sizes a, Sizes b) {
  if (a.size() < b.size()) std::swap(a, b);
  const std::size_t first = a.size() - b.size();
  for (std::size_t i = 0; i < b.size(); ++i) a[first + i] = broadcast(a[first + i], b[i]);
  return a;
}

Size product(const Sizes& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), Size(1), std::multiplies());
}

}  // namespace graphopt
