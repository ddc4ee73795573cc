#include "ir/attribute.hpp"

#include <cmath>

#include <fmt/format.h>

namespace graphopt {
namespace {

struct JsonPrinter {
  std::string& text;

  void operator()(const AttributeValue& value) const { std::visit(*this, value); }
  void operator()(std::monostate /*null*/) const { text += "null"; }
  void operator()(bool flag) const { text += flag ? "true" : "false"; }
  void operator()(std::int64_t number) const { text += fmt::format_int(number).c_str(); }
  void operator()(std::uint64_t number) const { text += fmt::format_int(number).c_str(); }

  void operator()(double number) const {
    const std::string digits = std::isnan(number) ? "nan" : fmt::to_string(number);
    text += std::isfinite(number) ? digits : R"({"float":")" + digits + R"("})";
    if (digits.find_first_of(".en") == std::string::npos) text += ".0";
  }

  void operator()(const std::string& string) const {
    text += '"';
    for (const char c : string) {
      if (c == '"' || c == '\\') text += '\\';
      static_cast<unsigned char>(c) < ' ' ? text += fmt::format("\\u{:04x}", int{c}) : text += c;
    }
    text += '"';
  }

  void operator()(const Attribute& entry) const {
    (*this)(entry.name);
    text += ':';
    (*this)(entry.value);
  }

  template <typename Item>
  void operator()(const std::vector<Item>& items) const {
    constexpr bool kIsDict = std::is_same_v<Item, Attribute>;
    text += kIsDict ? '{' : '[';
    for (const Item& item : items) {
      if (&item != items.data()) text += ',';
      (*this)(item);
    }
    text += kIsDict ? '}' : ']';
  }
};

}  // namespace

AttributeValue AttributeValue::list(AttributeList items) {
  Integers integers;
  for (const AttributeValue& item : items) {
    if (!std::holds_alternative<std::int64_t>(item)) return items;
    integers.push_back(std::get<std::int64_t>(item));
  }
  return integers;
}

AttributeList AttributeValue::items() const {
  if (const auto* integers = std::get_if<Integers>(this)) return {integers->begin(), integers->end()};
  return std::holds_alternative<AttributeList>(*this) ? std::get<AttributeList>(*this) : AttributeList();
}

std::optional<double> AttributeValue::real() const {
  return std::visit(
      []<typename Value>(const Value& value) -> std::optional<double> {
        if constexpr (std::is_arithmetic_v<Value>) return static_cast<double>(value);
        return std::nullopt;
      },
      *this);
}

std::string to_json(const AttributeValue& value) {
  std::string text;
  JsonPrinter{text}(value);
  return text;
}

std::string to_string(const Attribute& attribute) {
  if (const auto* number = std::get_if<double>(&attribute.value)) return fmt::to_string(*number);
  if (const auto* text = std::get_if<std::string>(&attribute.value)) return '"' + *text + '"';
  return to_json(attribute.value);
}

std::string canonical_text(const Attribute& attribute) {
  return to_json(attribute.value).append(" ").append(attribute.type);
}

bool same_value(const Attribute& a, const Attribute& b) { return canonical_text(a) == canonical_text(b); }

}  // namespace graphopt
