#include "formats/pir_attributes.hpp"

#include <array>
#include <cmath>

#include "formats/json_object.hpp"
#include "support/text.hpp"

namespace graphopt::pir {
namespace {

constexpr std::string_view kListSuffix = "[]";

/// Nothing unless `tagged` has only a type and a value, and the items of a list have one type.
std::optional<AttributeValue> untag(Node tagged, std::string& type) {
  const auto tag = tagged.is_object() && tagged.size() == 2 ? tagged.find("#") : std::nullopt;
  if (!tag || !tag->is_string()) return std::nullopt;
  type = tag->string();
  if (const auto special = tagged.find("VD"); special && special->is_string())
    return parse_non_finite(special->string());
  const auto data = tagged.find("D");
  if (!data || (type == "0.a_array" && !data->is_list())) return std::nullopt;
  if (type != "0.a_array") return data->value();
  AttributeList items;
  type.clear();
  for (const Node item : data->items()) {
    const std::string previous = type;
    std::optional<AttributeValue> value = untag(item, type);
    if (!value || (!items.empty() && type != previous)) return std::nullopt;
    items.push_back(std::move(*value));
  }
  type += kListSuffix;
  return AttributeValue::list(std::move(items));
}

// Auto-parallel names a segment's scope `/auto_parallel/rc_3`, or `/auto_parallel/rc_3_exclude_rc`.
void read_segment(std::string_view scope, Metadata& metadata) {
  constexpr std::string_view kPrefix = "/auto_parallel/rc_";
  const std::size_t at = scope.find(kPrefix);
  if (at == std::string_view::npos) return;
  scope.remove_prefix(at + kPrefix.size());
  metadata.segment = parse_integer(scope.substr(0, scope.find_first_not_of("0123456789")));
  metadata.keep = scope.find("_exclude_rc") != std::string_view::npos;
}

}  // namespace

Attribute make(std::string name, AttributeValue value, std::string type) {
  constexpr std::array<std::string_view, 10> kAnnotations{
      "struct_name",      "op_role",          "op_namescope",    "op_callstack",       "chunk_id",
      "fwd_recompute_id", "bwd_recompute_id", "is_recompute_op", "is_recompute_bw_op", "scheduling_priority"};
  const bool annotation = std::ranges::count(kAnnotations, name) > 0;
  return {std::move(name), std::move(value), std::move(type), annotation};
}

Attribute read_attribute(Node entry) {
  const Node tagged = entry["AT"];
  std::string name(entry["N"].string());
  std::string type;
  if (auto value = untag(tagged, type)) return make(std::move(name), std::move(*value), std::move(type));
  static_cast<void>(tagged.members());  // which rejects anything but an object
  return make(std::move(name), tagged.value(), "");
}

std::string tagged_json(const AttributeValue& value, std::string_view type) {
  // By the alternatives of AttributeValue.
  constexpr std::array kWidest{"", "0.a_bool", "0.a_i64", "0.a_i64", "0.a_f64", "0.a_str", "[]", "[]", ""};
  if (type.empty()) type = kWidest.at(value.index());
  if (type.empty()) return to_json(value);
  if (type.ends_with(kListSuffix)) {
    type.remove_suffix(kListSuffix.size());
    const AttributeList items = value.items();
    const auto item = [&](std::size_t i) { return tagged_json(items[i], type); };
    return R"({"#":"0.a_array","D":)" + json_list(JsonStyle::Compact, items.size(), item) + '}';
  }
  const double number = value.real().value_or(0);
  if (std::isfinite(number)) return fmt::format(R"({{"#":{},"D":{}}})", json_string(type), to_json(value));
  const char* infinity = number < 0 ? "-INF" : "INF";
  return fmt::format(R"({{"#":{},"VD":"{}"}})", json_string(type), std::isnan(number) ? "NAN" : infinity);
}

bool has_role(const Op& op) { return op.get<std::int64_t>("op_role", -1) >= 0; }

Metadata metadata_in_attributes(const Op& op) {
  Metadata metadata{.recomputed = op.get("is_recompute_bw_op", false)};
  for (const char* name : {"op_namescope", "struct_name"}) {
    const auto* scope = op.find<std::string>(name);
    if (scope == nullptr) continue;
    metadata.scope = trim(*scope, "/");
    read_segment(*scope, metadata);
  }
  if (const auto* segment = op.find<std::int64_t>("fwd_recompute_id")) metadata.segment = *segment;
  if (!has_role(op)) return metadata;
  // Bit 0 of a role is for the backward pass, and bit 1 for the optimizer.
  constexpr std::array kPhases{Phase::Forward, Phase::Backward, Phase::Update, Phase::Backward};
  metadata.phase = kPhases.at(static_cast<std::size_t>(op.get<std::int64_t>("op_role", 0) % 4));
  return metadata;
}

std::vector<Attribute> attributes_with_metadata(Op op, bool has_roles) {
  const Metadata old = metadata_in_attributes(op);
  const Metadata& now = op.metadata;
  const auto store = [&](bool is_present, const Attribute& attribute) {
    is_present ? op.set(attribute) : op.erase(attribute.name);
  };
  if (now.scope != old.scope) op.set(string("struct_name", '/' + now.scope + '/'));
  if (now.recomputed != old.recomputed) store(now.recomputed, boolean("is_recompute_bw_op", true));
  if (now.segment != old.segment)
    store(now.segment.has_value(), int32("fwd_recompute_id", now.segment.value_or(0)));
  if (now.phase != old.phase && has_roles)
    store(now.phase.has_value(), int32("op_role", static_cast<int>(now.phase.value_or(Phase::Forward))));
  return std::move(op.attributes);
}

}  // namespace graphopt::pir
