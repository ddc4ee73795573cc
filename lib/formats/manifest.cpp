#include <nlohmann/json.hpp>

#include "formats/document.hpp"
#include "formats/formats.hpp"

namespace graphopt {

std::string write_manifest(const Manifest& manifest, const std::string& forward,
                           const std::string& backward) {
  using Json = nlohmann::ordered_json;
  const auto text_or_null = [](const std::string& text) { return text.empty() ? Json() : Json(text); };
  Json json = {{"format", "graphopt-split"},
               {"version", 1},
               {"forward", forward},
               {"backward", text_or_null(backward)},
               {"updates", manifest.updates}};
  for (const auto& [key, entries] : {std::pair("inputs", &manifest.inputs),
                                     {"parameters", &manifest.parameters},
                                     {"state", &manifest.state},
                                     {"outputs", &manifest.outputs},
                                     {"saved", &manifest.saved},
                                     {"shape_only", &manifest.shape_only},
                                     {"output_gradients", &manifest.output_gradients},
                                     {"gradients", &manifest.gradients}}) {
    Json& list = json[key] = Json::array();
    for (const Manifest::Entry& entry : *entries) {
      list.push_back({{"name", entry.name}, {"type", entry.type}});
      if (std::string_view(key).ends_with("gradients")) list.back()["of"] = text_or_null(entry.of);
    }
  }
  return json.dump(1, ' ', false, Json::error_handler_t::replace) + '\n';
}

std::vector<std::string> gradient_owners(const Program& program) {
  std::vector<std::string> owners;
  for (const Output& output : program.outputs)
    owners.push_back(output.name.ends_with("@GRAD") ? output.name.substr(0, output.name.rfind('@')) : "");
  Document document;
  const auto header = document.parse(program.envelope.json).find("torch");
  if (!header || !header->is_object()) return owners;
  const std::vector<Node> names = header->items("gradients");  // which follow the loss
  for (std::size_t i = 0; i < names.size() && i + 1 < owners.size(); ++i) owners[i + 1] = names[i].string();
  return owners;
}

}  // namespace graphopt
