#include <fmt/format.h>

#include "analysis/phases.hpp"
#include "report/report.hpp"
#include "support/text.hpp"

namespace graphopt {
namespace {

std::string typed(const Program& program, ValueId value) {
  return fmt::format("{}: {}", program.label(value), program.types.text(program.values[value].type));
}

void append_line(std::string_view line, std::string& text) { (text += printable(line)) += '\n'; }

}  // namespace

std::string op_line(const Program& program, const Op& op) {
  std::vector<std::string> results;
  std::vector<std::string> operands;
  std::vector<std::string> attributes;
  for (const ValueId result : op.results) results.push_back(typed(program, result));
  for (const ValueId operand : op.operands) operands.push_back(program.label(operand));
  for (const Attribute& attribute : op.attributes) {
    if (!attribute.annotation) attributes.push_back(attribute.name + '=' + to_string(attribute));
  }
  std::string line =
      fmt::format("{}{}{}({})", join(results), results.empty() ? "" : " = ", op.name, join(operands));
  if (!attributes.empty()) line += fmt::format(" {{{}}}", join(attributes, " "));
  if (!op.nested_ops.empty()) {
    std::vector<std::string> captured;
    for (const ValueId value : op.captured) captured.push_back(program.label(value));
    line += fmt::format(" regions({})", join(captured));
  }
  if (op.metadata.segment) line += fmt::format(" [segment {}]", *op.metadata.segment);
  if (op.metadata.recomputed) line += " [recomputed]";
  if (op.facts.kind == OpKind::Fence) line += " [fence]";
  if (!op.metadata.scope.empty()) line += "  @" + op.metadata.scope;
  return printable(line);
}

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
