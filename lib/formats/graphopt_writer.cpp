#include <array>

#include "formats/graphopt_json.hpp"

namespace graphopt {
namespace {

// These keys come first in any object; the others follow in alphabetical order.
constexpr std::array<std::string_view, 10> kLeadingKeys{"op",   "in",    "out",   "name",  "type",
                                                        "kind", "attrs", "scope", "phase", "facts"};

void append_string(const std::string& string, std::string& text) {
  const auto is_plain = [](unsigned char c) { return c >= ' ' && c != '"' && c != '\\'; };
  if (!std::ranges::all_of(string, is_plain)) {
    text += Json(string).dump();
    return;
  }
  text += '"';
  text += string;
  text += '"';
}

void append(const Json& json, std::string& text);

void append_object(const Json::object_t& object, std::string& text) {
  std::vector<std::pair<std::ptrdiff_t, const Json::object_t::value_type*>> entries;
  for (const auto& entry : object) {
    entries.emplace_back(std::ranges::find(kLeadingKeys, entry.first) - kLeadingKeys.begin(), &entry);
  }
  std::ranges::sort(entries, {},
                    [](const auto& entry) { return std::tie(entry.first, entry.second->first); });
  text += '{';
  for (std::size_t i = 0; i < entries.size(); ++i) {
    if (i > 0) text += ", ";
    append_string(entries[i].second->first, text);
    text += ": ";
    append(entries[i].second->second, text);
  }
  text += '}';
}

void append(const Json& json, std::string& text) {
  if (json.is_object()) {
    append_object(json.get_ref<const Json::object_t&>(), text);
  } else if (json.is_array()) {
    text += '[';
    for (std::size_t i = 0; i < json.size(); ++i) {
      if (i > 0) text += ", ";
      append(json[i], text);
    }
    text += ']';
  } else if (json.is_string()) {
    append_string(json.get_ref<const std::string&>(), text);
  } else {
    text += json.dump();
  }
}

void write_marks(const Marks& marks, Json& json) {
  if (!marks.scope.empty()) json["scope"] = marks.scope;
  if (marks.phase) json["phase"] = name_of(*marks.phase);
  if (marks.recomputed) json["recomputed"] = true;
  if (!marks.segment) json.erase("segment");
}

std::string op_line(const Program& program, const Op& op) {
  if (!op.source.empty() && !op.edited) return op.source;
  Json json = op.source.empty() ? Json{{"op", op.name}} : Json::parse(op.source);
  json["in"] = Json::array();
  for (const ValueId operand : op.operands)
    json["in"].push_back(operand == kNone ? Json() : Json(program.label(operand)));
  for (std::size_t i = 0; i < op.results.size(); ++i) {
    const Value& value = program.values[op.results[i]];
    json["out"][i]["name"] = value.name;
    json["out"][i]["type"] = program.types.text(value.type);
  }
  for (const Attribute& attribute : op.attributes)
    json["attrs"][attribute.name] = Json::parse(attribute.json);
  write_marks(op.marks, json);
  return one_line(json);
}

template <typename Line>
void append_list(std::string_view key, std::size_t size, const Line& line, std::string& text) {
  text += fmt::format(",\n \"{}\": [", key);
  for (std::size_t i = 0; i < size; ++i) {
    text += i == 0 ? "\n  " : ",\n  ";
    text += line(i);
  }
  text += size == 0 ? "]" : "\n ]";
}

}  // namespace

std::string one_line(const Json& json) {
  std::string text;
  append(json, text);
  return text;
}

std::string write_graphopt_json(const Program& program) {
  Json rest = Json::parse(program.envelope.json);
  const Json old_inputs = rest["inputs"];
  const Json outputs = rest["outputs"];
  for (const char* key : {"format", "version", "inputs", "outputs"}) rest.erase(key);

  std::string text = fmt::format(R"({{"format": "graphopt", "version": {})", program.envelope.version);
  for (const auto& entry : rest.items())
    text += fmt::format(",\n {}: {}", Json(entry.key()).dump(), one_line(entry.value()));
  const auto input_line = [&](std::size_t i) {
    if (i < old_inputs.size()) return one_line(old_inputs[i]);  // passes only add inputs
    const Value& value = program.values[program.inputs[i]];
    return one_line(
        {{"name", value.name}, {"type", program.types.text(value.type)}, {"kind", name_of(value.origin)}});
  };
  append_list("inputs", program.inputs.size(), input_line, text);
  append_list(
      "ops", program.ops.size(), [&](std::size_t i) { return op_line(program, program.ops[i]); }, text);
  return text + fmt::format(",\n \"outputs\": {}}}\n", one_line(outputs));
}

}  // namespace graphopt
