#include "formats/formats.hpp"

#include "formats/graphopt_json.hpp"
#include "formats/pir.hpp"
#include "formats/sniffing.hpp"

namespace graphopt {

Program read_program(std::string file) {
  const std::string text = as_json_text(std::move(file));
  Document document;
  const Node root = document.parse(text);
  if (root.is_object() && root.find("base_code")) return read_pir(root, text);
  if (root.is_object() && root.find("graph_module"))
    fail(
        "this is the graph of a .pt2 archive, which has no backward pass; write the step with "
        "graphopt.torch.export instead");
  if (root.is_object() && root.find("format")) return read_graphopt_json(root);
  fail(
      R"(at the top level: this is neither Paddle PIR JSON (no "base_code") nor graphopt JSON (no "format"))");
}

std::string write_program(const Program& program) {
  return program.envelope.format == Format::Pir ? write_pir(program) : write_graphopt_json(program);
}

}  // namespace graphopt
