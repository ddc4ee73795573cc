#include "formats/pir_regions.hpp"

#include <nlohmann/json.hpp>

#include "formats/pir.hpp"

namespace graphopt {
namespace {

using Json = nlohmann::json;

class Renumbering {
 public:
  explicit Renumbering(Builder& outer) : outer_(outer) {}

  Json write(const NewBlock& block) {
    numbers_ = {{0, 0}};
    const std::vector<Value>& values = block.program.values;
    for (const auto& [inner, value] : block.captured)
      numbers_[values[inner].number] = outer_.value(value).number;
    Json json = {{"args", Json::array()}, {"ops", Json::array()}};
    for (const ValueId argument : block.arguments)
      json["args"].push_back({{"#", values[argument].number},
                              {"TT", Json::parse(pir_type_text(block.program.type_of(argument)))}});
    for (const std::string& op : pir_op_texts(block.program)) json["ops"].push_back(Json::parse(op));
    Json region = {{"blocks", Json::array({json})}};
    renumber_region(region);
    return region;
  }

 private:
  /// A value that nothing defines keeps its number from being used again.
  std::int64_t new_number() { return outer_.value(outer_.add_values({Type()})[0]).number; }

  // Paddle gives the arguments of blocks negative numbers.
  void renumber_region(Json& region) {
    region["#"] = fmt::format("region_{}", new_number());
    for (Json& block : region["blocks"]) {
      block["#"] = fmt::format("block_{}", new_number());
      for (Json& argument : block["args"])
        argument["#"] = numbers_[argument["#"].get<std::int64_t>()] = -new_number();
      for (Json& op : block["ops"]) renumber_op(op);
    }
  }

  void renumber_op(Json& op) {
    for (Json& operand : op["I"]) operand["%"] = numbers_.at(operand["%"].get<std::int64_t>());
    if (op.contains("regions"))
      std::ranges::for_each(op["regions"], [&](Json& region) { renumber_region(region); });
    for (Json& result : op["O"]) {
      if (result["%"] != 0) result["%"] = numbers_[result["%"].get<std::int64_t>()] = new_number();
    }
  }

  Builder& outer_;
  std::map<std::int64_t, std::int64_t> numbers_;
};

}  // namespace

void set_pir_regions(Builder& outer, Op& op, const std::vector<NewBlock>& blocks) {
  Json regions = Json::array();
  for (const NewBlock& block : blocks) regions.push_back(Renumbering(outer).write(block));
  op.source.text = Json{{"regions", regions}}.dump();
  read_pir_regions(outer.program(), op);
}

}  // namespace graphopt
