// PIR's spellings of op names, types and NaN.

#include <array>
#include <utility>

#include <fmt/ranges.h>

#include "formats/pir.hpp"

namespace graphopt {
namespace {

constexpr std::array<std::pair<std::string_view, std::string_view>, 5> kDialects{
    {{"0.", "builtin."}, {"1.", "pd_op."}, {"2.", "cf."}, {"3.", "custom_op."}, {"4.", "dist_op."}}};

constexpr std::string_view kElementPrefix = "0.t_";

std::optional<Element> read_element(std::string_view tag) {
  if (!tag.starts_with(kElementPrefix)) return std::nullopt;
  tag.remove_prefix(kElementPrefix.size());
  if (tag == "ui8") return Element::U8;
  if (tag == "index") return Element::I64;
  return element_named(tag);
}

std::vector<std::int64_t> read_dims(Node node) {
  Integers dims = node.integers();
  for (std::int64_t& dim : dims) dim = std::max(dim, kDynamic);
  return dims;
}

}  // namespace

std::string expand_op_name(std::string_view name) {
  for (const auto& [digit, dialect] : kDialects) {
    if (name.starts_with(digit)) return std::string(dialect).append(name.substr(digit.size()));
  }
  return std::string(name == "p" ? "builtin.parameter" : name);
}

std::string compress_op_name(const std::string& name) {
  for (const auto& [digit, dialect] : kDialects) {
    if (name.starts_with(dialect)) return std::string(digit) + name.substr(dialect.size());
  }
  return name;
}

std::string with_loadable_nans(std::string json) {
  constexpr std::string_view kWritten = R"("VD":"NaN")";
  for (std::size_t at = 0; (at = json.find(kWritten, at)) != std::string::npos;)
    json.replace(at, kWritten.size(), R"("VD":"NAN")");
  return json;
}

Type read_pir_type(Node node) {
  const std::string_view tag = node["#"].string();
  Type type;
  type.kind = tag == "NULL" ? Type::Kind::Absent : Type::Kind::Opaque;
  if (tag == "0.t_dtensor") {
    const auto element = read_element(node["D"].item(0)["#"].string());
    if (element) type = Type::tensor(*element, read_dims(node["D"].item(1)));
  } else if (tag == "4.t_dist_dtensor") {  // one rank holds only its own shard
    type = read_pir_type(node["D"].item(0));
    type.dims = read_dims(node["D"].item(2));
  } else if (tag == "0.t_vec") {
    type.kind = Type::Kind::Tuple;
    for (const Node member : node.items("D")) type.members.push_back(read_pir_type(member));
  }
  type.spelling = node.compact();
  return type;
}

std::string pir_type_text(const Type& type) {
  // A pass that changes a type may leave the old spelling in it.
  if (!type.spelling.empty() && to_string(read_pir_type(Document().parse(type.spelling))) == to_string(type))
    return type.spelling;
  if (type.kind == Type::Kind::Tuple) {
    std::vector<std::string> members;
    for (const Type& member : type.members) members.push_back(pir_type_text(member));
    return fmt::format(R"({{"#":"0.t_vec","D":[{}]}})", fmt::join(members, ","));
  }
  if (!type.is_tensor()) return R"({"#":"NULL"})";
  return fmt::format(R"({{"#":"0.t_dtensor","D":[{{"#":"0.t_{}"}},[{}],"NCHW",[],0]}})",
                     type.element == Element::U8 ? "ui8" : name_of(type.element), fmt::join(type.dims, ","));
}

}  // namespace graphopt
