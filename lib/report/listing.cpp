
#include "analysis/phases.hpp"
#include "report/report.hpp"
#include "support/text.hpp"

namespace graphopt {
namespace {

std::string typed(const Program& program, ValueId value) {
  return fmt::format("{}: {}", program.label(value), program.types.text(program.values[value].type));
}

}  // namespace

std::string op_line(const Program& program, const Op& op) {
  const auto labels = [&](const std::vector<ValueId>& values, bool with_types) {
    std::vector<std::string> texts;
    for (const ValueId value : values)
      texts.push_back(with_types ? typed(program, value) : program.label(value));
    return join(texts);
  };
  std::vector<std::string> attributes;
  for (const Attribute& attribute : op.attributes) {
    if (!attribute.annotation) attributes.push_back(attribute.name + '=' + to_string(attribute));
  }
  std::string line = fmt::format("{}{}{}({})", labels(op.results, true), op.results.empty() ? "" : " = ",
                                 op.name, labels(op.operands, false));
  if (!attributes.empty()) line += fmt::format(" {{{}}}", join(attributes, " "));
  if (!op.nested_ops.empty()) line += fmt::format(" regions({})", labels(op.captured, false));
  if (op.metadata.segment) line += fmt::format(" [segment {}]", *op.metadata.segment);
  if (op.metadata.recomputed) line += " [recomputed]";
  if (op.facts.kind == OpKind::Fence) line += " [fence]";
  if (!op.metadata.scope.empty()) line += "  @" + op.metadata.scope;
  return printable(line);
}

std::string program_text(const Program& program) {
  std::string text;
  for (const ValueId input : program.inputs)
    text += line_of("{} {}", name_of(program.values[input].origin), typed(program, input));
  const Phases phases = infer_phases(program);
  std::optional<Phase> heading;
  for (OpId id = 0; id < program.op_count(); ++id) {
    if (program.ops[id].is_declaration()) continue;
    if (heading != phases.of_op[id]) text += fmt::format("# {}\n", name_of(phases.of_op[id]));
    heading = phases.of_op[id];
    text += op_line(program, program.ops[id]) + '\n';
  }
  for (const Output& output : program.outputs)
    text += line_of("output {} = {}", output.name, program.label(output.value));
  return text;
}

}  // namespace graphopt
