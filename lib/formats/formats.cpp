#include "formats/formats.hpp"

#include "formats/graphopt_json.hpp"
#include "formats/pir.hpp"
#include "ir/text.hpp"

namespace graphopt {
namespace {

// Names the files that people are likely to pass by mistake.
void reject_near_miss(std::string_view text) {
  if (trim(text).empty()) fail("the file is empty");
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff"))
    fail("the file is UTF-16; save it as UTF-8");
  if (text.starts_with('\x80')) fail("this is a pickle, such as .pdparams; give the program's .json file");
  if (text.starts_with("version https://git-lfs"))
    fail("this is a Git LFS pointer; fetch the file with git lfs pull");
  if (text.substr(0, 64).find('\0') != std::string_view::npos) {
    fail("this is a binary file, not JSON; an old .pdmodel must be saved again with Paddle 3");
  }
}

}  // namespace

Program read_program(std::string_view text) {
  reject_near_miss(text);
  Document document;
  const Node root = document.parse(text);
  if (root.is_object() && root.find("base_code")) return read_pir(root, text);
  if (root.is_object() && root.find("format")) return read_graphopt_json(root);
  fail(
      R"(at the top level: this is neither Paddle PIR JSON (no "base_code") nor graphopt JSON (no "format"))");
}

std::string write_program(const Program& program) {
  return program.envelope.format == Format::Pir ? write_pir(program) : write_graphopt_json(program);
}

}  // namespace graphopt
