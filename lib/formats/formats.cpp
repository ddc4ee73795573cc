#include "formats/formats.hpp"

#include "formats/graphopt_json.hpp"
#include "formats/pir.hpp"

namespace graphopt {

Program read_program(std::string file) {
  OpList ops(as_json_text(std::move(file)));
  const Node root = ops.frame();
  if (root.is_object() && root.find("base_code")) return read_pir(ops);
  if (root.is_object() && root.find("graph_module"))
    fail(
        "this is the graph of a .pt2 archive, which has no backward pass; write the step with "
        "graphopt.torch.export instead");
  if (root.is_object() && root.find("format")) return read_graphopt_json(ops);
  fail(
      R"(at the top level: this is neither Paddle PIR JSON (no "base_code") nor graphopt JSON (no "format"))");
}

std::map<std::string, InputKeys> read_input_keys(const Program& program) {
  std::map<std::string, InputKeys> by_input;
  if (program.envelope.format != Format::Graphopt) return by_input;
  Document document;
  for (const Node input : document.parse(program.envelope.json).items("inputs")) {
    InputKeys& keys = by_input[std::string(input["name"].string())];
    for (const auto& [key, value] : input.members()) {
      if (key != "name" && key != "type" && key != "kind") keys.emplace(key, value.compact());
    }
  }
  // Where an input rests makes no difference if it is only fetched and stored.
  std::vector<bool> is_used_in_place(program.values.size());
  for (const Op& op : program.ops)
    op.for_each_use([&](Slot /*slot*/, ValueId value) {
      is_used_in_place[value] = is_used_in_place[value] || !op.facts.streams;
    });
  for (const ValueId input : program.inputs) {
    if (!is_used_in_place[input]) by_input[program.values[input].name].erase("on_host");
  }
  return by_input;
}

std::map<std::string, std::string> read_decompositions(const Program& program) {
  std::map<std::string, std::string> bodies;
  if (program.envelope.format != Format::Graphopt) return bodies;
  Document document;
  const auto list = document.parse(program.envelope.json).find("decompositions");
  for (const Node entry : list && list->is_list() ? list->items() : std::vector<Node>()) {
    if (!entry.is_object() || !entry.find("into"))
      continue;  // an older file may have its own use for the key
    std::string signature = std::string(entry["op"].string()) + to_json(entry["attrs"].value());
    for (const Node type : entry["in"].items()) (signature += ' ') += to_string(parse_type(type.string()));
    bodies[signature] = entry["into"].compact();
  }
  return bodies;
}

std::string call_signature(const Program& program, const Op& op) {
  std::string signature = op.name + to_json(op.attributes);
  for (const ValueId operand : op.operands)
    (signature += ' ') += to_string(operand == kNone ? Type() : program.sized_type_of(operand));
  return signature;
}

void write_program(const Program& program, const Sink& sink) {
  program.envelope.format == Format::Pir ? write_pir(program, sink) : write_graphopt_json(program, sink);
}

std::string write_program(const Program& program) {
  std::string text;
  write_program(program, [&](std::string_view part) { text += part; });
  return text;
}

void save_program(const std::string& path, const Program& program) {
  write_file(path, [&](const Sink& sink) { write_program(program, sink); });
}

}  // namespace graphopt
