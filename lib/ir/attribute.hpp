#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace graphopt {

struct Attribute;
struct AttributeValue;

using Integers = std::vector<std::int64_t>;
using AttributeList = std::vector<AttributeValue>;
using AttributeDict = std::vector<Attribute>;

/// The std::monostate is null. So that each value has one form, a list that is empty or all integers is
/// `Integers`, a std::uint64_t is above the range of std::int64_t, and a dictionary is sorted by name.
struct AttributeValue : std::variant<std::monostate, bool, std::int64_t, std::uint64_t, double, std::string,
                                     Integers, AttributeList, AttributeDict> {
  using variant::variant;

  /// `items` as `Integers` if they can be, and otherwise as they are.
  static AttributeValue list(AttributeList items);

  /// The items of either kind of list; none for any other value.
  [[nodiscard]] AttributeList items() const;

  /// Any number or boolean, as a real number.
  [[nodiscard]] std::optional<double> real() const;
};

struct Attribute {
  std::string name;
  AttributeValue value;
  std::string type;         ///< In a dialect with typed attributes: `0.a_i32`, or `0.a_i32[]` for a list.
  bool annotation = false;  ///< It does not change what the op computes.
};

/// Compact JSON, with `{"float":"inf"}` and the like for numbers that JSON lacks.
std::string to_json(const AttributeValue& value);

/// As it is shown to people.
std::string to_string(const Attribute& attribute);

/// A text that is equal for two attributes exactly if `same_value` holds. It leaves out the name.
std::string canonical_text(const Attribute& attribute);

/// Compares types and exact values: 1 is not 1.0, 0.0 is not -0.0, and NaN equals NaN.
bool same_value(const Attribute& a, const Attribute& b);

}  // namespace graphopt
