#include <fmt/format.h>

#include "analysis/phases.hpp"
#include "ir/text.hpp"
#include "report/report.hpp"

namespace graphopt {
namespace {

struct ContentText {
  const Attribute& attribute;

  std::string operator()(std::monostate /*undecoded*/) const { return attribute.json; }
  std::string operator()(const std::string& text) const { return '"' + text + '"'; }
  std::string operator()(const std::vector<std::int64_t>& numbers) const {
    std::vector<std::string> items;
    items.reserve(numbers.size());
    for (const std::int64_t number : numbers) items.push_back(std::to_string(number));
    return '[' + join(items, ",") + ']';
  }
  std::string operator()(const auto& scalar) const { return fmt::format("{}", scalar); }
};

std::string typed(const Program& program, ValueId value) {
  return fmt::format("{}: {}", program.label(value), program.types.text(program.values[value].type));
}

std::string op_line(const Program& program, const Op& op) {
  std::vector<std::string> results;
  std::vector<std::string> operands;
  std::vector<std::string> attributes;
  for (const ValueId result : op.results) results.push_back(typed(program, result));
  for (const ValueId operand : op.operands) operands.push_back(program.label(operand));
  for (const Attribute& attribute : op.attributes) {
    if (!attribute.annotation)
      attributes.push_back(attribute.name + '=' + std::visit(ContentText{attribute}, attribute.content));
  }
  std::string line =
      fmt::format("{}{}{}({})", join(results), results.empty() ? "" : " = ", op.name, join(operands));
  if (!attributes.empty()) line += fmt::format(" {{{}}}", join(attributes, " "));
  if (!op.nested_ops.empty()) {
    std::vector<std::string> captured;
    for (const ValueId value : op.captured) captured.push_back(program.label(value));
    line += fmt::format(" regions({})", join(captured));
  }
  if (op.marks.segment) line += fmt::format(" [segment {}]", *op.marks.segment);
  if (op.marks.recomputed) line += " [recomputed]";
  if (op.facts.purpose == Purpose::Fence) line += " [fence]";
  if (!op.marks.scope.empty()) line += "  @" + op.marks.scope;
  return line;
}

// A name from the file must not break a line or drive the terminal.
void append_line(std::string_view line, std::string& text) {
  for (const char c : line) {
    const auto code = static_cast<unsigned char>(c);
    if (code < ' ' || code == 0x7f) {
      text += fmt::format("\\x{:02x}", code);
    } else {
      text += c;
    }
  }
  text += '\n';
}

}  // namespace

std::string program_text(const Program& program) {
  std::string text;
  for (const ValueId input : program.inputs)
    append_line(fmt::format("{} {}", name_of(program.values[input].origin), typed(program, input)), text);
  const Phases phases = infer_phases(program);
  std::optional<Phase> heading;
  for (OpId id = 0; id < program.op_count(); ++id) {
    if (program.ops[id].is_declaration()) continue;
    if (heading != phases.of_op[id]) text += fmt::format("# {}\n", name_of(phases.of_op[id]));
    heading = phases.of_op[id];
    append_line(op_line(program, program.ops[id]), text);
  }
  for (const Output& output : program.outputs)
    append_line(fmt::format("output {} = {}", output.name, program.label(output.value)), text);
  return text;
}

}  // namespace graphopt
