#include "pipeline/options.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <cmath>

#include "ir/type.hpp"
#include "support/assert.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace graphopt {
namespace {

using Kind = OptionSpec::Kind;

std::int64_t to_count(std::string_view text) {
  constexpr std::int64_t kMost = 1'000'000'000'000;
  const auto count = parse_integer(text);
  if (!count || *count < 0 || *count > kMost) fail("'{}' is not a whole number from 0 to {}", text, kMost);
  return *count;
}

double to_number(std::string_view text) {
  const bool percent = text.ends_with('%');
  const auto number = parse_real(text.substr(0, text.size() - (percent ? 1 : 0)));
  if (!number || *number < 0) fail("'{}' is not a number from 0 up", text);
  return percent ? *number / 100 : *number;
}

void check_value(const OptionSpec& spec, const std::string& item) {
  if (item.empty()) fail("a value is missing; write {}={}", spec.name, value_hint(spec));
  if (spec.kind == Kind::Count || spec.kind == Kind::Counts) to_count(item);
  if (spec.kind == Kind::Number || spec.kind == Kind::Numbers) to_number(item);
  if (spec.kind == Kind::Bytes || spec.kind == Kind::Sizes) parse_bytes(item);
  if (spec.kind == Kind::Budget && item.ends_with('%')) {
    to_number(item);
  } else if (spec.kind == Kind::Budget && item != "min") {
    parse_bytes(item);
  }
  const bool bad_flag = spec.kind == Kind::Flag && item != "true" && item != "false";
  const bool bad_choice = spec.kind == Kind::Choice && std::ranges::count(spec.choices, item) == 0;
  if (bad_flag || bad_choice)
    fail("'{}' is not one of {}{}", item, value_hint(spec), suggestion(item, spec.choices));
}

bool is_list(Kind kind) { return kind == Kind::List || kind == Kind::Counts || kind == Kind::Numbers; }

AttributeValue value_of_item(Kind kind, const std::string& item) {
  if (kind == Kind::Flag) return item == "true";
  if (kind == Kind::Count || kind == Kind::Counts) return to_count(item);
  if (kind == Kind::Number || kind == Kind::Numbers) return to_number(item);
  if (kind == Kind::Budget && item.ends_with('%')) return AttributeDict{{"share", to_number(item)}};
  if (kind == Kind::Bytes || kind == Kind::Sizes || (kind == Kind::Budget && item != "min"))
    return parse_bytes(item);
  return item;
}

// One that has both kinds of quote cannot have been within either.
std::string quoted_if_needed(const std::string& item) {
  if (item.find_first_of(" \t\r\n,{}[]\"'") == std::string::npos) return item;
  if (item.find('"') == std::string::npos) return '"' + item + '"';
  return item.find('\'') == std::string::npos ? '\'' + item + '\'' : item;
}

std::string with_underscores(std::string name) {
  std::ranges::replace(name, '-', '_');
  return name;
}

}  // namespace

void Options::set(const std::string& name, const std::vector<std::string>& items) {
  const OptionSpec& option = spec(name);
  within(fmt::format("option {}", option.name), [&] {
    if (given(option.name)) fail("the option is given twice");
    if (items.size() > 1 && !is_list(option.kind) && option.kind != Kind::Sizes)
      fail("the option takes one value; options are separated by spaces, not commas");
    std::vector<std::string> values = items;
    if (values.empty()) values.emplace_back(option.kind == Kind::Flag ? "true" : "");
    for (const std::string& value : values) check_value(option, value);
    given_[option.name] = std::move(values);
  });
}

const OptionSpec& Options::spec(const std::string& name) const {
  std::vector<std::string> names;
  for (const OptionSpec& option : *specs_) {
    if (with_underscores(option.name) == with_underscores(name)) return option;
    names.push_back(option.name);
  }
  fail("there is no option '{}'; the pass has {}{}", name, names.empty() ? "none" : join(names),
       suggestion(name, names));
}

std::vector<std::string> Options::list(const std::string& name) const {
  if (given(name)) return given_.at(name);
  GRAPHOPT_ASSERT(std::ranges::count(*specs_, name, &OptionSpec::name) == 1);  // the pass declares it
  const std::vector<std::string_view> items = split(spec(name).fallback, ',');
  return {items.begin(), items.end()};
}

std::string Options::text(const std::string& name) const { return join(list(name), ","); }

std::int64_t Options::bytes(const std::string& name) const { return parse_bytes(text(name)); }

std::vector<std::int64_t> Options::counts(const std::string& name) const {
  std::vector<std::int64_t> values;
  for (const std::string& item : list(name)) values.push_back(to_count(item));
  return values;
}

std::vector<double> Options::numbers(const std::string& name) const {
  std::vector<double> values;
  for (const std::string& item : list(name)) values.push_back(to_number(item));
  return values;
}

std::vector<std::int64_t> Options::sizes(const std::string& name) const {
  std::vector<std::int64_t> values;
  for (const std::string& item : list(name)) values.push_back(parse_bytes(item));
  return values;
}

std::vector<ParsedPass::Option> Options::parsed() const {
  std::vector<ParsedPass::Option> options;
  for (const OptionSpec& option : *specs_) {
    if (!given(option.name)) continue;
    AttributeList values;
    std::vector<std::string> texts;
    for (const std::string& item : list(option.name)) {
      const auto* number = std::get_if<std::int64_t>(&values.emplace_back(value_of_item(option.kind, item)));
      texts.push_back(number != nullptr ? std::to_string(*number) : quoted_if_needed(item));
    }
    const bool is_bare = option.kind == Kind::Flag && flag(option.name);
    options.push_back({option.name,
                       is_list(option.kind) || values.size() > 1 ? AttributeValue::list(values) : values[0],
                       is_bare ? option.name : option.name + '=' + join(texts, ",")});
  }
  return options;
}

double bytes_in_unit(std::string_view text) {
  std::string unit(text);
  std::ranges::transform(unit, unit.begin(),
                         [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
  double binary = 1;
  double decimal = 1;
  for (const std::string prefix : {"k", "m", "g", "t", "p"}) {
    binary *= 1024;
    decimal *= 1000;
    if (unit == prefix || unit == prefix + "i" || unit == prefix + "ib") return binary;
    if (unit == prefix + "b") return decimal;
  }
  return unit.empty() || unit == "b" ? 1 : 0;
}

// The number may be written as in Python: 2e7, 20_000.
std::int64_t parse_bytes(std::string_view text) {
  const std::size_t digits = text.find_last_of("0123456789.") + 1;
  std::string numeral(text.substr(0, digits));
  std::erase(numeral, '_');
  const double scale = bytes_in_unit(trim(text.substr(digits)));
  const auto number = parse_real(numeral);
  if (!number || *number < 0 || scale == 0 || *number * scale > static_cast<double>(kMostBytes))
    fail("'{}' is not a size such as 4096 or 64KiB", text);
  if (scale == 1 && *number != std::floor(*number))
    fail("'{}' is not a whole number of bytes; it lacks a unit such as GiB, or for a share a % sign", text);
  return std::llround(*number * scale);
}

double parse_share(std::string_view text) {
  const double share = to_number(text);
  if (share >= 1 && !text.ends_with('%'))
    fail("'{}' would be {:g}%; write it with a % sign", text, 100 * share);
  return share;
}

std::string value_hint(const OptionSpec& spec) {
  // In the order of the kinds.
  constexpr std::array kHints{"true|false", "N",       "X",       "SIZE",    "SIZE|X%|min", "",
                              "TEXT",       "A,B,...", "N,N,...", "X,X,...", "SIZE,..."};
  return spec.kind == Kind::Choice ? join(spec.choices, "|") : kHints.at(static_cast<std::size_t>(spec.kind));
}

}  // namespace graphopt
