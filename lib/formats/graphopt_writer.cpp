#include <unordered_map>

#include <fmt/ranges.h>

#include "formats/graphopt_json.hpp"

namespace graphopt {
namespace {

std::string quote(std::string_view string) {
  std::string text;
  append_quoted(string, text);
  return text;
}

/// An object whose values are JSON text. Its keys must outlive it.
class Fields {
 public:
  explicit Fields(std::optional<Node> object) {
    if (!object) return;
    for (const auto& [key, value] : object->members()) fields_.emplace_back(key, value.one_line());
  }

  void erase(std::string_view key) {
    std::erase_if(fields_, [&](const Field& field) { return field.first == key; });
  }

  void set(std::string_view key, std::string json) {
    erase(key);
    fields_.emplace_back(key, std::move(json));
  }

  std::string one_line() {
    std::ranges::sort(fields_, comes_before, &Field::first);
    std::string text = "{";
    for (const auto& [key, json] : fields_) {
      if (text.size() > 1) text += ", ";
      append_quoted(key, text);
      (text += ": ") += json;
    }
    return text += '}';
  }

 private:
  using Field = std::pair<std::string_view, std::string>;
  std::vector<Field> fields_;
};

class Writer {
 public:
  Writer(const Program& program, const Sink& sink) : program_(program), sink_(sink) {}

  void write() && {
    Document document;
    const Node envelope = document.parse(program_.envelope.json);
    text_ += fmt::format(R"({{"format": "graphopt", "version": {})", program_.envelope.version);
    for (const auto& [key, value] : envelope.members()) {
      if (key != "format" && key != "version" && key != "inputs" && key != "ops" && key != "outputs")
        text_ += fmt::format(",\n {}: {}", quote(key), value.one_line());
    }
    if (!program_.envelope.half.empty() && !envelope.find("half"))
      text_ += fmt::format(",\n \"half\": {}", quote(program_.envelope.half));
    std::unordered_map<std::string_view, Node> old_inputs;
    for (const Node input : envelope.items("inputs")) old_inputs.emplace(input["name"].string(), input);
    append_list("inputs", program_.inputs.size(), [&](std::size_t i) {
      const auto old = old_inputs.find(program_.values[program_.inputs[i]].name);
      text_ += old == old_inputs.end() ? added_input(program_.inputs[i]) : old->second.one_line();
    });
    append_list("ops", program_.ops.size(), [&](std::size_t i) {
      const Op& op = program_.ops[i];
      if (op.source.empty() || op.edited) {
        text_ += patched(op);
      } else {
        text_ += op.source.view();
      }
    });
    text_ += ",\n \"outputs\": [";
    for (const Output& output : program_.outputs)
      (text_ += text_.back() == '[' ? "" : ", ") += quote(program_.values[output.value].name);
    text_ += "]}\n";
    sink_(text_);
  }

 private:
  template <typename Append>
  void append_list(std::string_view key, std::size_t size, const Append& append_item) {
    text_ += fmt::format(",\n \"{}\": [", key);
    for (std::size_t i = 0; i < size; ++i) {
      text_ += i == 0 ? "\n  " : ",\n  ";
      append_item(i);
      if (text_.size() < 1 << 16) continue;
      sink_(text_);
      text_.clear();
    }
    text_ += size == 0 ? "]" : "\n ]";
  }

  [[nodiscard]] Fields value_fields(ValueId id, std::optional<Node> old) const {
    Fields fields(old);
    fields.set("name", quote(program_.values[id].name));
    fields.set("type", quote(program_.types.text(program_.values[id].type)));
    if (program_.values[id].placement == Placement::Host) fields.set("on_host", "true");
    return fields;
  }

  [[nodiscard]] std::string added_input(ValueId id) const {
    Fields fields = value_fields(id, std::nullopt);
    fields.set("kind", quote(name_of(program_.values[id].origin)));
    if (const auto order = program_.dim_orders.find(id); order != program_.dim_orders.end())
      fields.set("dim_order", fmt::format("{}", order->second));
    return fields.one_line();
  }

  [[nodiscard]] std::string operand_list(const Op& op) const {
    std::string text = "[";
    for (const ValueId operand : op.operands) {
      if (text.size() > 1) text += ", ";
      text += operand == kNone ? "null" : quote(program_.values[operand].name);
    }
    return text += ']';
  }

  [[nodiscard]] std::string result_list(const Op& op, const std::vector<Node>& old) const {
    std::string text = "[";
    for (std::size_t i = 0; i < op.results.size(); ++i) {
      if (i > 0) text += ", ";
      text += value_fields(op.results[i], i < old.size() ? std::optional(old[i]) : std::nullopt).one_line();
    }
    return text += ']';
  }

  // Starts from the op as it was read, which may have keys that graphopt does not know.
  std::string patched(const Op& op) {
    const Node old = op_document_.parse(op.source.empty() ? "{}" : op.source.view());
    Fields fields(old);
    fields.set("op", quote(op.name));
    fields.set("in", operand_list(op));
    if (!op.results.empty()) fields.set("out", result_list(op, old.items("out")));
    if (!op.attributes.empty() && !old.find("attrs")) {  // passes leave the attributes of old ops alone
      Fields attributes(std::nullopt);
      for (const Attribute& attribute : op.attributes)
        attributes.set(attribute.name, attribute_document_.parse(attribute.json).one_line());
      fields.set("attrs", attributes.one_line());
    }
    if (op.facts.generator != kNone) {
      Fields facts(old.find("facts"));
      facts.set("generator", std::to_string(op.facts.generator));
      fields.set("facts", facts.one_line());
    }
    if (!op.metadata.scope.empty()) fields.set("scope", quote(op.metadata.scope));
    if (op.metadata.phase) fields.set("phase", quote(name_of(*op.metadata.phase)));
    if (op.metadata.recomputed) fields.set("recomputed", "true");
    if (!op.metadata.segment) fields.erase("segment");
    return fields.one_line();
  }

  const Program& program_;
  const Sink& sink_;
  Document op_document_;
  Document attribute_document_;
  std::string text_;
};

}  // namespace

void write_graphopt_json(const Program& program, const Sink& sink) { Writer(program, sink).write(); }

}  // namespace graphopt
