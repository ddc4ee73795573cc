#include "formats/tensors.hpp"

#include <array>
#include <bit>
#include <cstring>

#include <fmt/ranges.h>

#include "formats/document.hpp"
#include "support/text.hpp"

namespace graphopt {
namespace {

struct Spelling {
  Element element;
  std::string_view safetensors;
  std::string_view numpy;
};
constexpr std::array<Spelling, 11> kSpellings{{{Element::Bool, "BOOL", "|b1"},
                                               {Element::U8, "U8", "|u1"},
                                               {Element::U16, "U16", "<u2"},
                                               {Element::I8, "I8", "|i1"},
                                               {Element::I16, "I16", "<i2"},
                                               {Element::I32, "I32", "<i4"},
                                               {Element::I64, "I64", "<i8"},
                                               {Element::F16, "F16", "<f2"},
                                               {Element::BF16, "BF16", "bfloat16"},
                                               {Element::F32, "F32", "<f4"},
                                               {Element::F64, "F64", "<f8"}}};

Element element_spelt(std::string_view text, std::string_view Spelling::*format) {
  const auto* found = std::ranges::find(kSpellings, text, format);
  if (found == kSpellings.end()) fail("elements of type '{:.20}' cannot be read", text);
  return found->element;
}

Tensor make_tensor(Element element, const std::vector<std::int64_t>& dims, std::string_view bytes) {
  if (std::ranges::any_of(dims, [](std::int64_t dim) { return dim < 0; })) fail("a size is negative");
  Type type = Type::tensor(element, dims);
  if (type.bytes() != std::ssize(bytes))
    fail("{} takes {} bytes, but {} are given", to_string(type), type.bytes(), bytes.size());
  return {std::move(type), std::string(bytes)};
}

/// Takes a little-endian length of `size` bytes off `file`, and then the header of that length.
std::string_view take_header(std::string_view& file, std::size_t size) {
  std::uint64_t length = 0;
  if (file.size() >= size) std::memcpy(&length, file.data(), size);
  if (file.size() < size || length > file.size() - size)
    fail("the file is cut short, or is neither a safetensors nor a .npy file");
  const std::string_view header = file.substr(size, length);
  file.remove_prefix(size + length);
  return header;
}

Tensor read_npy(std::string_view file) {
  const bool is_first_version = file.substr(6, 1) == "\x01";
  file.remove_prefix(std::min<std::size_t>(8, file.size()));
  const std::string_view header = take_header(file, is_first_version ? 2 : 4);
  const auto field = [&](std::string_view key, char open, char close) {
    const std::size_t at = header.find(key);
    const std::size_t begin = at == std::string_view::npos ? at : header.find(open, at + key.size());
    const std::size_t end = begin == std::string_view::npos ? begin : header.find(close, begin + 1);
    if (end == std::string_view::npos) fail("the file's header has no {}", key);
    return header.substr(begin + 1, end - begin - 1);
  };
  if (trim(field("'fortran_order'", ':', ',')) != "False")
    fail("the file is in Fortran order; save numpy.ascontiguousarray of it");
  std::vector<std::int64_t> dims;
  for (const std::string_view dim : split(trim(field("'shape'", '(', ')'), ", "), ','))
    dims.push_back(parse_integer(trim(dim)).value_or(-1));
  return make_tensor(element_spelt(field("'descr'", '\'', '\''), &Spelling::numpy), dims, file);
}

std::string decode_base64(Node node) {
  constexpr std::string_view kDigits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string bytes;
  unsigned bits = 0;
  int count = 0;
  for (const char digit : trim(node.string(), "=")) {
    if (kDigits.find(digit) == std::string_view::npos) node.fail("expected base64");
    bits = bits << 6 | static_cast<unsigned>(kDigits.find(digit));
    if ((count += 6) >= 8) bytes += static_cast<char>(bits >> (count -= 8));
  }
  return bytes;
}

}  // namespace

Tensors read_tensors(std::string_view file, const std::string& name) {
  if (file.starts_with("\x93NUMPY")) return {{name, read_npy(file)}};
  if (file.starts_with("PK\x03\x04"))
    fail("the file is a zip archive, such as .npz or .pt; give safetensors or .npy files");
  Document document;
  Tensors tensors;
  for (const Member& member : document.parse(take_header(file, 8)).members()) {
    if (member.key == "__metadata__") continue;
    const Node entry = member.value;
    const std::int64_t begin = entry["data_offsets"].item(0).integer();
    const std::int64_t end = entry["data_offsets"].item(1).integer();
    if (begin < 0 || end < begin || end > std::ssize(file))
      entry.fail("a tensor's data are not within the file");
    const std::string_view dtype = entry["dtype"].string();
    const std::vector<std::int64_t> dims = entry["shape"].integers();
    tensors[std::string(member.key)] = entry.locate([&] {
      return make_tensor(element_spelt(dtype, &Spelling::safetensors), dims,
                         file.substr(static_cast<std::size_t>(begin), static_cast<std::size_t>(end - begin)));
    });
  }
  return tensors;
}

std::string write_safetensors(const Tensors& tensors) {
  std::string header = "{";
  std::size_t size = 0;
  for (const auto& [name, tensor] : tensors) {
    if (header.size() > 1) header += ',';
    append_quoted(name, header);
    header += fmt::format(R"(:{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})",
                          std::ranges::find(kSpellings, tensor.type.element, &Spelling::element)->safetensors,
                          fmt::join(tensor.type.dims, ","), size, size + tensor.bytes.size());
    size += tensor.bytes.size();
  }
  header += '}';
  header.resize((header.size() + 7) / 8 * 8, ' ');
  const auto length = std::bit_cast<std::array<char, 8>>(std::uint64_t{header.size()});
  std::string file = std::string(length.data(), length.size()) + header;
  file.reserve(file.size() + size);
  for (const auto& [name, tensor] : tensors) file += tensor.bytes;
  return file;
}

std::vector<InputDetails> read_input_details(const Program& program) {
  std::vector<InputDetails> details;
  if (program.envelope.format == Format::Graphopt) {
    Document document;
    for (const Node input : document.parse(program.envelope.json).items("inputs")) {
      const auto constant = input.find("constant");
      details.push_back({input.find("dim_order") ? input["dim_order"].integers() : Integers(),
                         constant ? std::optional(decode_base64(*constant)) : std::nullopt});
    }
  }
  details.resize(program.inputs.size());
  return details;
}

}  // namespace graphopt
