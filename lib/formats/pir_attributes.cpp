#include "formats/pir_attributes.hpp"

#include <array>

#include <nlohmann/json.hpp>

namespace graphopt::pir {
namespace {

using Json = nlohmann::json;

Attribute make(std::string name, std::string_view kind, const Json& data, Attribute::Content content) {
  const bool annotation = is_annotation(name);
  return {std::move(name), std::string(R"({"#":")").append(kind) + R"(","D":)" + data.dump() + '}',
          std::move(content), annotation};
}

std::string_view dtype_name(Element element) {
  // In the order of the enumeration.
  constexpr std::array kNames{"bool",     "uint8",   "uint16",  "uint32",        "uint64",      "int8",
                              "int16",    "int32",   "int64",   "float8_e4m3fn", "float8_e5m2", "float16",
                              "bfloat16", "float32", "float64", "complex64",     "complex128"};
  return kNames.at(static_cast<std::size_t>(element));
}

}  // namespace

Attribute boolean(std::string name, bool value) { return make(std::move(name), "0.a_bool", value, value); }
Attribute int32(std::string name, std::int64_t value) {
  return make(std::move(name), "0.a_i32", value, value);
}
Attribute int64(std::string name, std::int64_t value) {
  return make(std::move(name), "0.a_i64", value, value);
}
Attribute float32(std::string name, double value) {
  return make(std::move(name), "0.a_f32", static_cast<float>(value), double{static_cast<float>(value)});
}
Attribute float64(std::string name, double value) { return make(std::move(name), "0.a_f64", value, value); }
Attribute string(std::string name, const std::string& value) {
  return make(std::move(name), "0.a_str", value, value);
}
Attribute shape(const std::vector<std::int64_t>& dims) { return make("shape", "1.a_intarray", dims, dims); }
Attribute dtype(Element element) {
  return make("dtype", "1.a_dtype", dtype_name(element), std::string(dtype_name(element)));
}
Attribute cpu_place() { return make("place", "1.a_place", {1, 0, ""}, {}); }
Attribute default_place() { return make("place", "1.a_place", {0, 0, ""}, {}); }

Attribute int64_list(std::string name, const std::vector<std::int64_t>& values) {
  Json items = Json::array();
  for (const std::int64_t value : values) items.push_back({{"#", "0.a_i64"}, {"D", value}});
  return make(std::move(name), "0.a_array", items, values);
}

Attribute widened(Attribute attribute) {
  for (const std::string_view narrow : {R"("0.a_i32")", R"("0.a_f32")"}) {
    for (std::size_t at = 0; (at = attribute.json.find(narrow, at)) != std::string::npos;)
      attribute.json.replace(at + narrow.size() - 3, 2, "64");
  }
  return attribute;
}

std::vector<double> reals_of(const Op& op, std::string_view name) {
  const auto attribute = std::ranges::find(op.attributes, name, &Attribute::name);
  std::vector<double> numbers;
  if (attribute == op.attributes.end()) return numbers;
  for (const Json& item : Json::parse(attribute->json).value("D", Json())) {
    if (!item.is_object() || !item.value("D", Json()).is_number()) return {};
    numbers.push_back(item["D"].get<double>());
  }
  return numbers;
}

bool is_annotation(std::string_view name) {
  constexpr std::array<std::string_view, 10> kAnnotations{
      "struct_name",      "op_role",          "op_namescope",    "op_callstack",       "chunk_id",
      "fwd_recompute_id", "bwd_recompute_id", "is_recompute_op", "is_recompute_bw_op", "scheduling_priority"};
  return std::ranges::count(kAnnotations, name) > 0;
}

}  // namespace graphopt::pir
