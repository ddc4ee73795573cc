#include <boost/locale/encoding_utf.hpp>

#include "formats/formats.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace graphopt {
namespace {

std::string from_utf16(std::string_view file, bool is_big_endian) {
  if (file.size() % 2 != 0) fail("this UTF-16 file is cut short");
  const auto byte = [&](std::size_t at) {
    return static_cast<unsigned char>(file[is_big_endian ? at ^ 1U : at]);
  };
  std::u16string units;
  for (std::size_t at = 0; at < file.size(); at += 2)
    units += static_cast<char16_t>(byte(at) | byte(at + 1) << 8);
  try {
    return boost::locale::conv::utf_to_utf<char>(units, boost::locale::conv::stop);
  } catch (const boost::locale::conv::conversion_error&) {
    fail("not valid JSON: this UTF-16 file has half of a surrogate pair");
  }
}

void reject_other_formats(std::string_view file) {
  using namespace std::string_view_literals;
  const std::string_view start = file.substr(0, 4096);
  const auto has = [&](std::string_view part) { return start.find(part) != std::string_view::npos; };
  if (trim(file).empty()) fail("the file is empty");
  if (file.starts_with("PK\x03\x04"))
    fail(
        "this is a zip archive; if it is a .pt2, convert it with `python -m graphopt.convert IN OUT`, and "
        "otherwise write "
        "the step with graphopt.torch.export");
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
    fail("this is a .pdmodel, in Paddle's older format; convert it with `python -m graphopt.convert IN OUT`");
  const bool is_json = trim(start).starts_with('{') && !has("{-#");
  const bool is_mlir =
      file.starts_with("ML\xefR") ||
      (!is_json && (has("func.func") || has("module {") || has("module @") || has("builtin.module")));
  if (is_mlir || trim(start).starts_with("HloModule"))
    fail("this is {}, which graphopt does not read; it takes programs from Paddle and PyTorch",
         !is_mlir ? "XLA's HLO"
                  : (has("stablehlo") || has("StableHLO") ? "StableHLO, in MLIR's syntax" : "MLIR"));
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
  reject_other_formats(file);
  return file;
}

}  // namespace graphopt
