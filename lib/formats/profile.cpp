#include "formats/document.hpp"
#include "formats/formats.hpp"

namespace graphopt {
namespace {

std::vector<std::string> read_types(Node entry, std::string_view key) {
  std::vector<std::string> types;
  for (const Node type : entry.items(key)) types.emplace_back(type.string());
  return types;
}

std::optional<std::int64_t> read_scratch(Node entry) {
  const std::optional<Node> bytes = entry.find("scratch_bytes");
  if (!bytes) return std::nullopt;
  if (bytes->integer() < 0 || bytes->integer() > kMostBytes) bytes->fail("expected a size in bytes");
  return bytes->integer();
}

}  // namespace

Profile read_profile(std::string_view text) {
  Document document;
  const Node root = document.parse(text);
  if (root["format"].string() != "graphopt-profile") root["format"].fail("expected \"graphopt-profile\"");
  if (const Node version = root["version"]; version.integer() != 1)
    version.fail("this release reads version 1 of the format, not {}", version.integer());
  Profile profile;
  if (const auto extrapolates = root.find("extrapolate")) profile.extrapolates = extrapolates->boolean();
  for (const Node entry : root["ops"].items()) {
    const std::string_view op = entry["op"].string();
    const std::array types{read_types(entry, "in"), read_types(entry, "out")};
    const Measurement measurement{entry["seconds"].amount(), read_scratch(entry)};
    entry.locate([&] { profile.add(op, types[0], types[1], measurement); });
  }
  return profile;
}

}  // namespace graphopt
