// Paddle writes with the same JSON library, so dumping with sorted keys gives its bytes.

#include <nlohmann/json.hpp>

#include "formats/pir.hpp"

namespace graphopt {
namespace {

using Json = nlohmann::json;

Json write_pir_type(const Type& type) {
  if (!type.spelling.empty()) return Json::parse(type.spelling);
  if (type.kind == Type::Kind::Tuple) {
    Json members = Json::array();
    for (const Type& member : type.members) members.push_back(write_pir_type(member));
    return {{"#", "0.t_vec"}, {"D", members}};
  }
  if (!type.is_tensor()) return {{"#", "NULL"}};
  const std::string_view name = type.element == Element::U8 ? "ui8" : name_of(type.element);
  const Json element = {{"#", fmt::format("0.t_{}", name)}};
  return {{"#", "0.t_dtensor"}, {"D", {element, type.dims, "NCHW", Json::array(), 0}}};
}

Json result_flags(const char* name, const std::vector<bool>& flags) {
  Json items = Json::array();
  for (const bool flag : flags) items.push_back({{"#", "0.a_bool"}, {"D", flag}});
  return {{"AT", {{"#", "0.a_array"}, {"D", items}}}, {"N", name}};
}

Json blank_op(const Program& program, const Op& op) {
  Json json = {
      {"#", compress_op_name(op.name)}, {"A", Json::array()}, {"I", Json::array()}, {"O", Json::array()}};
  std::vector<bool> persistent;
  for (const ValueId result : op.results) {
    json["O"].push_back({{"TT", write_pir_type(program.type_of(result))}});
    persistent.push_back(program.values[result].persistent);
  }
  if (std::ranges::count(persistent, true) > 0) json["OA"].push_back(result_flags("persistable", persistent));
  json["OA"].push_back(result_flags("stop_gradient", std::vector<bool>(op.results.size(), true)));
  return json;
}

// Starts from the old entries, which may have keys that graphopt does not know.
Json attribute_list(const Op& op, const Json& old) {
  Json list = Json::array();
  for (const Attribute& attribute : op.attributes) {
    const auto same =
        std::find_if(old.begin(), old.end(), [&](const Json& item) { return item["N"] == attribute.name; });
    Json& item = list.emplace_back(same == old.end() ? Json{{"N", attribute.name}} : *same);
    item["AT"] = Json::parse(attribute.json);
  }
  return list;
}

std::string op_text(const Program& program, const Op& op) {
  if (!op.source.empty() && !op.edited) return op.source;
  Json json = op.source.empty() ? blank_op(program, op) : Json::parse(op.source);
  json["A"] = attribute_list(op, json["A"]);
  for (std::size_t i = 0; i < op.operands.size(); ++i) {
    json["I"][i]["%"] = op.operands[i] == kNone ? 0 : program.values[op.operands[i]].number;
  }
  for (std::size_t i = 0; i < op.results.size(); ++i)
    json["O"][i]["%"] = program.values[op.results[i]].number;
  return json.dump();
}

}  // namespace

std::string write_pir(const Program& program) {
  // The ops go in as text, at a marker that no JSON dump can hold otherwise.
  Json envelope = Json::parse(program.envelope.json);
  envelope["program"]["regions"][0]["blocks"][0]["ops"].push_back(Json(Json::value_t::discarded));
  const std::string frame = envelope.dump();
  constexpr std::string_view kBefore = R"("ops":[)";
  constexpr std::string_view kMarker = "<discarded>";
  const std::size_t at = frame.find(fmt::format("{}{}", kBefore, kMarker)) + kBefore.size();

  std::string text = frame.substr(0, at);
  for (OpId op = 0; op < program.op_count(); ++op) {
    if (op > 0) text += ',';
    text += op_text(program, program.ops[op]);
  }
  text += frame.substr(at + kMarker.size());
  // An untouched program comes back byte for byte; a rewritten one has to load.
  if (std::ranges::any_of(program.ops, [](const Op& op) { return op.edited || op.source.empty(); }))
    text = with_loadable_nans(std::move(text));
  if (program.envelope.indent >= 0) text = Json::parse(text).dump(program.envelope.indent);
  if (program.envelope.ends_in_newline) text += '\n';
  return text;
}

}  // namespace graphopt
