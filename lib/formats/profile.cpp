#include "formats/document.hpp"
#include "formats/formats.hpp"

namespace graphopt {
namespace {

std::vector<std::string> read_types(Node entry, std::string_view key) {
  std::vector<std::string> types;
  for (const Node type : entry.items(key)) types.emplace_back(type.string());
  return types;
}

}  // namespace

Profile read_profile(std::string_view text) {
  Document document;
  const Node root = document.parse(text);
  if (root["format"].string() != "graphopt-profile") root["format"].fail("expected \"graphopt-profile\"");
  if (const Node version = root["version"]; version.integer() != 1)
    version.fail("this release reads version 1 of the format, not {}", version.integer());
  Profile profile;
  for (const Node entry : root["ops"].items())
    profile.add(entry["op"].string(), read_types(entry, "in"), read_types(entry, "out"),
                entry["seconds"].amount());
  return profile;
}

}  // namespace graphopt
