#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "ir/ids.hpp"

namespace graphopt {

enum class Element : std::uint8_t {
  Bool,
  U8,
  U16,
  U32,
  U64,
  I8,
  I16,
  I32,
  I64,
  F8E4M3,
  F8E5M2,
  F16,
  BF16,
  F32,
  F64,
  C64,
  C128
};

std::string_view name_of(Element element);
std::string_view dtype_name(Element element);  ///< `float32`, as NumPy and both frameworks call it.
std::optional<Element> element_named(std::string_view name);
std::int64_t bytes_of(Element element);
bool is_float(Element element);

/// A dimension that is known only when the program runs.
inline constexpr std::int64_t kDynamic = -1;

/// Bounds one tensor, and all of a program's tensors together, so that sums of sizes cannot overflow.
inline constexpr std::int64_t kMostBytes = std::int64_t{1} << 56;

struct Type {
  enum class Kind : std::uint8_t {
    Absent,  ///< An optional result that is not computed.
    Tensor,
    Tuple,
    Opaque,  ///< Anything else: a sparse tensor, a stack, an array.
  };

  Kind kind = Kind::Absent;
  Element element = Element::F32;
  std::vector<std::int64_t> dims;    ///< An opaque type that has been sized may have one, which is in bytes.
  std::vector<std::string> symbols;  ///< Empty, or for each dynamic dimension its formula, such as `n+1`.
  std::vector<Type> members;
  std::string spelling;  ///< As a PIR file wrote it, layout and all; empty for a type that graphopt made.

  static Type tensor(Element element, std::vector<std::int64_t> dims);

  [[nodiscard]] bool is_tensor() const { return kind == Kind::Tensor; }
  [[nodiscard]] bool is_dynamic() const;

  /// Dynamic dimensions count as 1, which makes these lower bounds. Throws above kMostBytes.
  [[nodiscard]] std::int64_t elements() const;
  [[nodiscard]] std::int64_t bytes() const;
};

Type without_formulas(Type type);

/// `f32[64,n]`, `(f32[2], i64[])` or `none`.
std::string to_string(const Type& type);

/// Reads `f32[64,n]`, `none` or `opaque`.
Type parse_type(std::string_view text);

/// Stores each distinct type once. References to its entries stay valid as it grows.
class TypeTable {
 public:
  TypeId intern(const Type& type);
  const Type& operator[](TypeId id) const { return entries_[id].type; }
  [[nodiscard]] const std::string& text(TypeId id) const { return entries_[id].text; }
  [[nodiscard]] std::int64_t bytes(TypeId id) const { return entries_[id].bytes; }

 private:
  struct Entry {
    Type type;
    std::string text;
    std::int64_t bytes = 0;
  };
  std::deque<Entry> entries_;
  std::unordered_map<std::string, TypeId> ids_;
};

// The formula of a dynamic dimension: names and whole numbers, with `+`, `-`, `*` and parentheses. `/`
// divides by a number, and rounds down.

using Bindings = std::map<std::string, std::int64_t, std::less<>>;

/// Whether a formula can have it as a name.
bool is_dimension_name(std::string_view text);

/// Throws if the formula is malformed.
std::vector<std::string> symbols_in(std::string_view formula);

/// Nothing if a name is unbound. Throws if the result is negative or overflows.
std::optional<std::int64_t> evaluate(std::string_view formula, const Bindings& bindings);

}  // namespace graphopt
