#include <unordered_map>

#include <fmt/ranges.h>

#include "formats/fingerprint.hpp"
#include "formats/graphopt_json.hpp"
#include "formats/json_object.hpp"

namespace graphopt {
namespace {

class GraphoptWriter {
 public:
  GraphoptWriter(const Program& program, const Sink& sink) : program_(program), sink_(sink) {}

  void write() && {
    Document document;
    const Node envelope = document.parse(program_.envelope.json);
    text_ += fmt::format(R"({{"format": "graphopt", "version": {})", program_.envelope.version);
    for (const auto& [key, value] : envelope.members()) {
      if (key != "format" && key != "version" && key != "inputs" && key != "ops" && key != "outputs")
        text_ += fmt::format(",\n {}: {}", json_string(key), value.text(kStyle));
    }
    if (!program_.envelope.half.empty() && !envelope.find("half"))
      text_ += fmt::format(",\n \"half\": {}", json_string(program_.envelope.half));
    std::unordered_map<std::string_view, std::optional<Node>> old_inputs;
    for (const Node input : envelope.items("inputs")) old_inputs.emplace(input["name"].string(), input);
    append_lines("inputs", program_.inputs,
                 [&](ValueId input) { text_ += input_text(input, old_inputs[program_.values[input].name]); });
    append_lines("ops", program_.ops, [&](const Op& op) { append_op(op); });
    const auto output = [&](std::size_t i) { return name_text(program_.outputs[i].value); };
    sink_(text_ + ",\n \"outputs\": " + json_list(kStyle, program_.outputs.size(), output) + "}\n");
  }

 private:
  static constexpr JsonStyle kStyle = JsonStyle::OneLine;

  void append_lines(std::string_view key, const auto& items, const auto& append_item) {
    text_ += fmt::format(",\n \"{}\": [", key);
    for (const auto& item : items) {
      text_ += &item == items.data() ? "\n  " : ",\n  ";
      append_item(item);
      if (text_.size() < 1 << 16) continue;
      sink_(text_);
      text_.clear();
    }
    text_ += items.empty() ? "]" : "\n ]";
  }

  [[nodiscard]] std::string name_text(ValueId id) const {
    return id == kNone ? "null" : json_string(program_.values[id].name);
  }

  std::string value_text(const AttributeValue& value) {
    return value_document_.parse(to_json(value)).text(kStyle);
  }

  [[nodiscard]] JsonObject value_object(ValueId id, std::optional<Node> old) const {
    const Value& value = program_.values[id];
    const std::string& type = program_.types.text(value.type);
    JsonObject json(kStyle, old);
    json.set("name", name_text(id));
    // The old text stays if it is the same type with other spacing.
    if (!old || ((*old)["type"].string() != type && to_string(parse_type((*old)["type"].string())) != type))
      json.set("type", json_string(type));
    const bool is_on_host = value.placement == Placement::Host;
    if (is_on_host != (old && read_newer_key<bool>(*old, "on_host"))) json.set("on_host", "true", is_on_host);
    if (value.gpu != (old ? read_newer_key<std::int64_t>(*old, "gpu") : 0))
      json.set("gpu", std::to_string(value.gpu), value.gpu != 0);
    if (!value.is_input() && value.original != (old ? read_newer_key<std::string>(*old, "origin") : ""))
      json.set("origin", json_string(value.original), !value.original.empty());
    return json;
  }

  [[nodiscard]] std::string input_text(ValueId id, std::optional<Node> old) const {
    JsonObject json = value_object(id, old);
    const Origin origin = program_.values[id].origin;
    json.set("kind", json_string(name_of(origin)), !old || old->find("kind") || origin != Origin::Data);
    if (const auto order = program_.dim_orders.find(id); order != program_.dim_orders.end())
      json.set("dim_order", fmt::format("{}", order->second));
    return json.text();
  }

  std::string facts_text(const Facts& facts, std::optional<Node> old) {
    JsonObject json(kStyle, old);
    for (const std::string_view key : kFactKeys) json.erase(key);
    for_each_declared_fact(
        facts, [&](std::string_view key, const AttributeValue& value) { json.set(key, value_text(value)); });
    return json.text();
  }

  void append_op(const Op& op) {
    const bool has_old_facts = op.source.facts_fingerprint == fingerprint(op.facts);
    if (has_old_facts && !op.source.text.empty() && op.source.fingerprint == fingerprint(program_, op)) {
      text_ += op.source.text.view();
      return;
    }
    const Node old = op_document_.parse(op.source.text.empty() ? "{}" : op.source.text.view());
    const std::vector<Node> old_results = old.items("out");
    const auto operand = [&](std::size_t i) { return name_text(op.operands[i]); };
    const auto result = [&](std::size_t i) {
      return value_object(op.results[i], item_at(old_results, i)).text();
    };
    JsonObject json(kStyle, old);
    json.set("op", json_string(op.name));
    json.set("in", json_list(kStyle, op.operands.size(), operand));
    json.set("out", json_list(kStyle, op.results.size(), result), !op.results.empty() || old.find("out"));
    if (!op.attributes.empty() || old.find("attrs")) json.set("attrs", value_text(op.attributes));
    if (!has_old_facts) json.set("facts", facts_text(op.facts, old.find("facts")));

    const auto& [scope, source, mesh, phase, segment, keep, recomputed] = op.metadata;
    json.set("scope", json_string(scope), !scope.empty());
    json.set("source", json_string(source), !source.empty());
    json.set("mesh", json_string(mesh), !mesh.empty());
    json.set("phase", json_string(name_of(phase.value_or(Phase::Forward))), phase.has_value());
    json.set("segment", std::to_string(segment.value_or(0)), segment.has_value());
    json.set("keep", "true", keep);
    json.set("recomputed", "true", recomputed);
    text_ += json.text();
  }

  const Program& program_;
  const Sink& sink_;
  Document op_document_;
  Document value_document_;
  std::string text_;
};

}  // namespace

void write_graphopt_json(const Program& program, const Sink& sink) { GraphoptWriter(program, sink).write(); }

}  // namespace graphopt
