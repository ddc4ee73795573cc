#include "ir/type.hpp"

#include <algorithm>
#include <array>

#include "support/error.hpp"
#include "support/text.hpp"

namespace graphopt {
namespace {

struct ElementInfo {
  std::string_view name;
  std::string_view dtype;
  std::int64_t bytes;
};

// In the order of the enumeration.
constexpr std::array<ElementInfo, 17> kElements{{
    {"bool", "bool", 1},
    {"u8", "uint8", 1},
    {"u16", "uint16", 2},
    {"u32", "uint32", 4},
    {"u64", "uint64", 8},
    {"i8", "int8", 1},
    {"i16", "int16", 2},
    {"i32", "int32", 4},
    {"i64", "int64", 8},
    {"f8e4m3fn", "float8_e4m3fn", 1},
    {"f8e5m2", "float8_e5m2", 1},
    {"f16", "float16", 2},
    {"bf16", "bfloat16", 2},
    {"f32", "float32", 4},
    {"f64", "float64", 8},
    {"c64", "complex64", 8},
    {"c128", "complex128", 16},
}};

std::string dim_text(const Type& type, std::size_t axis) {
  if (type.dims[axis] != kDynamic) return std::to_string(type.dims[axis]);
  return type.symbols.empty() || type.symbols[axis].empty() ? "?" : type.symbols[axis];
}

void add_dim(Type& type, std::string_view text) {
  const auto size = parse_integer(text);
  if (size && *size < 0) fail("dimension {} is negative; write ? or a name for a dynamic one", *size);
  const bool named = !size && text != "?";
  if (named) symbols_in(text);  // rejects a malformed formula
  type.dims.push_back(size.value_or(kDynamic));
  type.symbols.emplace_back(named ? text : "");
}

}  // namespace

std::string_view name_of(Element element) { return kElements.at(static_cast<std::size_t>(element)).name; }

std::string_view dtype_name(Element element) { return kElements.at(static_cast<std::size_t>(element)).dtype; }

std::int64_t bytes_of(Element element) { return kElements.at(static_cast<std::size_t>(element)).bytes; }

bool is_float(Element element) { return element >= Element::F16 && element <= Element::F64; }

std::optional<Element> element_named(std::string_view name) {
  for (std::size_t i = 0; i < kElements.size(); ++i) {
    if (kElements.at(i).name == name) return static_cast<Element>(i);
  }
  return std::nullopt;
}

Type Type::tensor(Element element, std::vector<std::int64_t> dims) {
  Type type;
  type.kind = Kind::Tensor;
  type.element = element;
  type.dims = std::move(dims);
  return type;
}

bool Type::is_dynamic() const {
  return std::ranges::count(dims, kDynamic) > 0 || std::ranges::any_of(members, &Type::is_dynamic);
}

std::int64_t Type::elements() const {
  if (!is_tensor() || std::ranges::count(dims, 0) > 0) return 0;
  std::int64_t count = 1;
  for (const std::int64_t dim : dims) {
    if (dim == kDynamic) continue;
    if (count > kMostBytes / bytes_of(element) / dim) {
      fail("type {} is larger than {}", to_string(*this), format_bytes(kMostBytes));
    }
    count *= dim;
  }
  return count;
}

std::int64_t Type::bytes() const {
  if (kind == Kind::Opaque) return dims.empty() ? 0 : dims[0];
  std::int64_t total = elements() * bytes_of(element);
  for (const Type& member : members) {
    total += member.bytes();
    if (total > kMostBytes) fail("a tuple is larger than {}", format_bytes(kMostBytes));
  }
  return total;
}

Type without_formulas(Type type) {
  type.symbols.clear();
  for (Type& member : type.members) member = without_formulas(std::move(member));
  return type;
}

std::string to_string(const Type& type) {
  std::vector<std::string> parts;
  switch (type.kind) {
    case Type::Kind::Absent: return "none";
    case Type::Kind::Opaque: return type.dims.empty() ? "opaque" : fmt::format("opaque[{}]", type.dims[0]);
    case Type::Kind::Tuple:
      for (const Type& member : type.members) parts.push_back(to_string(member));
      return fmt::format("({})", join(parts));
    case Type::Kind::Tensor: break;
  }
  for (std::size_t axis = 0; axis < type.dims.size(); ++axis) parts.push_back(dim_text(type, axis));
  return fmt::format("{}[{}]", name_of(type.element), join(parts, ","));
}

Type parse_type(std::string_view text) {
  text = trim(text);
  Type type;
  if (text == "none") return type;
  if (text == "opaque") {
    type.kind = Type::Kind::Opaque;
    return type;
  }
  const std::size_t open = text.find('[');
  if (open == std::string_view::npos || !text.ends_with(']'))
    fail("'{}' is not a type such as f32[64,784]", text);
  const auto element = element_named(trim(text.substr(0, open)));
  if (!element) {
    std::vector<std::string> known;
    known.reserve(kElements.size());
    for (const ElementInfo& info : kElements) known.emplace_back(info.name);
    fail("unknown element type '{}' (known: {})", text.substr(0, open), join(known));
  }
  type = Type::tensor(*element, {});
  for (const auto dim : split(trim(text.substr(open + 1, text.size() - open - 2)), ','))
    add_dim(type, trim(dim));
  if (!type.is_dynamic()) type.symbols.clear();
  return type;
}

TypeId TypeTable::intern(const Type& type) {
  std::string text = to_string(type);
  std::string key = text + type.spelling;
  const auto add_formulas = [&](const Type& part) { key += part.symbols.empty() ? "" : join(part.symbols); };
  add_formulas(type);
  std::ranges::for_each(type.members, add_formulas);
  if (const auto known = ids_.find(key); known != ids_.end()) return known->second;
  entries_.push_back({type, std::move(text), type.bytes()});
  return ids_[std::move(key)] = static_cast<TypeId>(entries_.size() - 1);
}

}  // namespace graphopt
