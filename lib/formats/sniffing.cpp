#include "formats/sniffing.hpp"

#include "support/error.hpp"
#include "support/text.hpp"

namespace graphopt {
namespace {

void append_utf8(std::uint32_t code, std::string& text) {
  const int tails = code < 0x80 ? 0 : (code < 0x800 ? 1 : (code < 0x10000 ? 2 : 3));
  text += static_cast<char>(tails == 0 ? code : (0xff80U >> tails & 0xffU) | code >> 6 * tails);
  for (int tail = tails - 1; tail >= 0; --tail) text += static_cast<char>(0x80U | (code >> 6 * tail & 0x3fU));
}

std::string from_utf16(std::string_view file, bool is_big_endian) {
  if (file.size() % 2 != 0) fail("this UTF-16 file is cut short");
  const auto unit = [&](std::size_t at) {
    const auto byte = [&](bool is_second) {
      return std::uint32_t{static_cast<unsigned char>(file[at + (is_second ? 1 : 0)])};
    };
    return byte(!is_big_endian) << 8 | byte(is_big_endian);
  };
  std::string text;
  for (std::size_t at = 0; at < file.size(); at += 2) {
    std::uint32_t code = unit(at);
    if (code >> 10 == 0x36 && at + 2 < file.size() && unit(at + 2) >> 10 == 0x37)
      code = 0x10000 + ((code & 0x3ffU) << 10 | (unit(at += 2) & 0x3ffU));
    append_utf8(code, text);
  }
  return text;
}

void reject_near_miss(std::string_view file) {
  using namespace std::string_view_literals;
  const std::string_view start = file.substr(0, 4096);
  const auto has = [&](std::string_view part) { return start.find(part) != std::string_view::npos; };
  if (trim(file).empty()) fail("the file is empty");
  if (file.starts_with("PK\x03\x04"))
    fail(
        "this is a zip archive, such as PyTorch's .pt2 or .pt; write the step with graphopt.torch.export "
        "instead");
  if (file.starts_with("\x1f\x8b")) fail("this is compressed; pipe it through gunzip, with - for its name");
  if (file.starts_with('\x80')) fail("this is a pickle, such as .pdparams; give the program's .json file");
  if (file.starts_with("version https://git-lfs"))
    fail("this is a Git LFS pointer; fetch the file with git lfs pull");
  if (file.starts_with("\x93NUMPY") || (file.size() > 9 && file.substr(5, 4) == "\0\0\0{"sv))
    fail("this holds tensors; give the program's .json file, and this to `graphopt run --inputs`");
  // Both are protocol buffers. ONNX starts with its version, and Paddle's old format with block 0, whose
  // parent is -1.
  if (file.size() > 2 && file[0] == '\x08' && file[1] > 0 && file[1] < ' ')
    fail(
        "this looks like ONNX, which holds no training step; export from PyTorch or Paddle with graphopt's "
        "bridges");
  if (file[0] == '\n' && has("\x08\x00\x10\xff\xff\xff\xff"sv))
    fail("this is an old .pdmodel; load it in Paddle 3 and save it again, which writes .json");
  if (start.substr(0, 64).find('\0') != std::string_view::npos)
    fail(
        "this is a binary file, not JSON; weights, or an old .pdmodel, are not a program that graphopt "
        "reads");
}

}  // namespace

std::string as_json_text(std::string file) {
  using namespace std::string_view_literals;
  const bool is_big_endian = file.starts_with("\xfe\xff") || file.starts_with("\0{\0"sv);
  if (is_big_endian || file.starts_with("\xff\xfe") ||
      (file.starts_with("{\0"sv) && file.size() > 3 && file[2] != 0 && file[3] == 0))
    file = from_utf16(file, is_big_endian);
  if (file.starts_with("\xef\xbb\xbf")) file.erase(0, 3);
  reject_near_miss(file);
  return file;
}

}  // namespace graphopt
