// Paddle writes with the same JSON library, so dumping with sorted keys gives its bytes.

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "formats/pir.hpp"

namespace graphopt {
namespace {

using Json = nlohmann::json;

std::string type_text(const Type& type) {
  if (!type.spelling.empty()) return type.spelling;
  if (type.kind == Type::Kind::Tuple) {
    std::vector<std::string> members;
    for (const Type& member : type.members) members.push_back(type_text(member));
    return fmt::format(R"({{"#":"0.t_vec","D":[{}]}})", fmt::join(members, ","));
  }
  if (!type.is_tensor()) return R"({"#":"NULL"})";
  return fmt::format(R"({{"#":"0.t_dtensor","D":[{{"#":"0.t_{}"}},[{}],"NCHW",[],0]}})",
                     type.element == Element::U8 ? "ui8" : name_of(type.element), fmt::join(type.dims, ","));
}

template <typename Items, typename Spell>
std::string list_of(const Items& items, const Spell& spell) {
  std::string text;
  for (const auto& item : items) (text += text.empty() ? "" : ",") += spell(item);
  return '[' + text + ']';
}

// As text, since a pass may add an op for each that there was, and building documents would be most of its
// time.
std::string new_op_text(const Program& program, const Op& op) {
  const auto flags = [&](std::string_view name, const auto& holds) {
    const auto flag = [&](ValueId value) {
      return holds(value) ? R"({"#":"0.a_bool","D":true})" : R"({"#":"0.a_bool","D":false})";
    };
    return fmt::format(R"({{"AT":{{"#":"0.a_array","D":{}}},"N":"{}"}})", list_of(op.results, flag), name);
  };
  const auto is_persistent = [&](ValueId value) { return program.values[value].persistent; };
  return fmt::format(
      R"({{"#":"{}","A":{},"I":{},"O":{},"OA":[{}{}]}})", compress_op_name(op.name),
      list_of(
          op.attributes,
          [](const Attribute& each) { return fmt::format(R"({{"AT":{},"N":"{}"}})", each.json, each.name); }),
      list_of(op.operands,
              [&](ValueId value) {
                return fmt::format(R"({{"%":{}}})", value == kNone ? 0 : program.values[value].number);
              }),
      list_of(op.results,
              [&](ValueId value) {
                return fmt::format(R"({{"%":{},"TT":{}}})", program.values[value].number,
                                   type_text(program.type_of(value)));
              }),
      std::ranges::any_of(op.results, is_persistent) ? flags("persistable", is_persistent) + ',' : "",
      flags("stop_gradient", [](ValueId /*value*/) { return true; }));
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
  if (op.source.empty()) return new_op_text(program, op);
  if (!op.edited) return std::string(op.source.view());
  Json json = Json::parse(op.source.view());
  json["A"] = attribute_list(op, json["A"]);
  for (std::size_t i = 0; i < op.operands.size(); ++i) {
    json["I"][i]["%"] = op.operands[i] == kNone ? 0 : program.values[op.operands[i]].number;
  }
  for (std::size_t i = 0; i < op.results.size(); ++i)
    json["O"][i]["%"] = program.values[op.results[i]].number;
  return json.dump();
}

}  // namespace

void write_pir(const Program& program, const Sink& sink) {
  // The ops go in as text, at a marker that no JSON dump can hold otherwise.
  Json envelope = Json::parse(program.envelope.json);
  envelope["program"]["regions"][0]["blocks"][0]["ops"].push_back(Json(Json::value_t::discarded));
  const std::string frame = envelope.dump();
  constexpr std::string_view kBefore = R"("ops":[)";
  constexpr std::string_view kMarker = "<discarded>";
  const std::size_t at = frame.find(fmt::format("{}{}", kBefore, kMarker)) + kBefore.size();

  // An untouched program comes back byte for byte; a rewritten one has to load.
  const bool is_rewritten =
      std::ranges::any_of(program.ops, [](const Op& op) { return op.edited || op.source.empty(); });
  const bool is_indented = program.envelope.indent >= 0;
  std::string text = frame.substr(0, at);
  for (OpId op = 0; op < program.op_count(); ++op) {
    if (op > 0) text += ',';
    std::string line = op_text(program, program.ops[op]);
    text += is_rewritten ? with_loadable_nans(std::move(line)) : line;
    if (is_indented || text.size() < 1 << 16) continue;
    sink(text);
    text.clear();
  }
  text += frame.substr(at + kMarker.size());
  sink((is_indented ? Json::parse(text).dump(program.envelope.indent) : text) +
       (program.envelope.ends_in_newline ? "\n" : ""));
}

}  // namespace graphopt
