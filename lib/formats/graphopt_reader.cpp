#include <array>
#include <unordered_map>

#include "formats/fingerprint.hpp"
#include "formats/graphopt_json.hpp"
#include "formats/json_object.hpp"
#include "support/id_set.hpp"
#include "support/text.hpp"

namespace graphopt {
namespace {

template <typename Enum>
Enum read_choice(Node node, std::initializer_list<std::pair<std::string_view, Enum>> choices) {
  std::vector<std::string> names;
  for (const auto& [name, choice] : choices) {
    if (name == node.string()) return choice;
    names.emplace_back(name);
  }
  node.fail("'{}' is not one of {}", node.string(), join(names));
}

bool read_flag(Node node, std::string_view key) {
  const auto flag = node.find(key);
  return flag && flag->boolean();
}

Slot read_slot(Node node) {
  if (node.integer() < 0 || node.integer() >= kNone) node.fail("{} is not a position", node.integer());
  return static_cast<Slot>(node.integer());
}

std::vector<Slot> read_slots(Node node, std::string_view key) {
  std::vector<Slot> slots;
  for (const Node slot : node.items(key)) slots.push_back(read_slot(slot));
  return slots;
}

Effect read_effect(Node facts) {
  const bool random = read_flag(facts, "random");
  const bool collective = read_flag(facts, "collective");
  const auto pure = facts.find("pure");
  if ((random || collective) && pure && pure->boolean()) pure->fail("a random or collective op is not pure");
  if (random && collective) return Effect::Ordered;  // which keeps its order against both
  if (random) return Effect::Random;
  if (collective) return Effect::Collective;
  if (!pure) return Effect::Unknown;
  return pure->boolean() ? Effect::Pure : Effect::Ordered;
}

// A fact that went unread, such as a write, would let a wrong rewrite be proved.
void reject_misspelt_facts(Node facts) {
  // Files that are older than `tf32` may have keys like it, so it is not suggested.
  static const std::vector<std::string> kKnown(kFactKeys.begin(), kFactKeys.end() - 1);
  for (const auto& [key, value] : facts.members()) {
    if (std::ranges::count(kFactKeys, key) == 0 && !suggestion(key, kKnown).empty())
      value.fail("there is no such fact{}", suggestion(key, kKnown));
  }
}

Facts read_facts(Node node) {
  reject_misspelt_facts(node);
  Facts facts{.effect = read_effect(node),
              .writes = read_slots(node, "writes"),
              .statistics = read_slots(node, "statistics"),
              .next_statistics = read_slots(node, "next_statistics"),
              .shape_only = read_slots(node, "shape_only")};
  for (const Node view : node.items("views"))
    facts.views.push_back({read_slot(view["result"]), read_slot(view["operand"])});
  for (const Node order : node.items("dim_orders")) {
    std::vector<std::int64_t> axes;
    for (const Node axis : order.items()) axes.push_back(axis.integer());
    facts.dim_orders.push_back(std::move(axes));
  }
  if (const auto update = node.find("update")) {
    facts.update = Update{read_slot((*update)["parameter"]), read_slot((*update)["gradient"])};
  }
  facts.replayable = facts.effect == Effect::Random && read_flag(node, "replayable");
  if (const auto bytes = node.find("generator_bytes")) facts.generator_bytes = read_slot(*bytes);
  if (const auto generator = node.find("generator")) facts.generator = read_slot(*generator);
  if (read_flag(node, "copy") && facts.effect == Effect::Pure && facts.writes.empty())
    facts.kind = OpKind::Copy;
  if (read_flag(node, "gradient")) facts.kind = OpKind::Gradient;
  if (read_flag(node, "selects")) facts.kind = OpKind::Select;
  if (const auto fusion = node.find("fusion")) {
    facts.fusion = read_choice<Fusion>(
        *fusion, {{"fusible", Fusion::Fusible}, {"constant", Fusion::Constant}, {"heavy", Fusion::Heavy}});
  }
  facts.uses_tf32 = read_newer_key<bool>(node, "tf32");
  if (const auto flops = node.find("flops")) facts.flops = flops->amount();
  if (const auto bytes = node.find("bytes")) facts.bytes = bytes->amount();
  if (const auto seconds = node.find("seconds")) facts.seconds = seconds->amount();
  return facts;
}

Metadata read_metadata(Node op) {
  Metadata metadata{.keep = read_flag(op, "keep"), .recomputed = read_flag(op, "recomputed")};
  if (const auto scope = op.find("scope")) metadata.scope = scope->string();
  if (const auto source = op.find("source")) metadata.source = source->string();
  if (const auto mesh = op.find("mesh")) metadata.mesh = mesh->string();
  if (const auto segment = op.find("segment")) metadata.segment = segment->integer();
  if (const auto phase = op.find("phase")) {
    metadata.phase = read_choice<Phase>(
        *phase, {{"forward", Phase::Forward}, {"backward", Phase::Backward}, {"update", Phase::Update}});
  }
  return metadata;
}

// A key that graphopt does not know might change what the op computes, so the proof compares it.
std::string unknown_keys(Node op) {
  constexpr std::array<std::string_view, 12> kKnown{"op",      "in",    "out",        "attrs",
                                                    "facts",   "scope", "phase",      "mesh",
                                                    "segment", "keep",  "recomputed", "source"};
  std::string text;
  for (const auto& [key, value] : op.members()) {
    if (std::ranges::find(kKnown, key) == kKnown.end())
      text += fmt::format("{}={} ", json_string(key), value.compact());
  }
  const std::vector<Node> results = op.items("out");
  for (std::size_t i = 0; i < results.size(); ++i) {
    for (const auto& [key, value] : results[i].members()) {
      const bool is_known = key == "name" || key == "type" || (key == "on_host" && value.compact() == "true");
      if (!is_known) text += fmt::format("{}.{}={} ", i, json_string(key), value.compact());
    }
  }
  return text;
}

class GraphoptReader {
 public:
  explicit GraphoptReader(OpList& file) : file_(file) {}

  Program read() && {
    const Node root = file_.frame();
    if (const auto dims = root.find("dims")) read_example_sizes(*dims);
    program_.ops.reserve(file_.size());
    program_.values.reserve(file_.size() + root.items("inputs").size());
    for (const Node input : root.items("inputs")) read_input(input);
    file_.for_each(root["ops"], [&](Node op) { program_.ops.push_back(read_op(op)); });
    for (const Node output : root["outputs"].items())
      program_.outputs.push_back({std::string(output.string()), use(output)});
    return std::move(program_);
  }

 private:
  void read_example_sizes(Node dims) {
    for (const auto& [name, size] : dims.members()) {
      if (size.integer() < 0) size.fail("a size must not be negative");
      program_.bindings[std::string(name)] = size.integer();
    }
  }

  void read_input(Node node) {
    program_.inputs.push_back(define(node));
    Value& value = program_.values.back();
    const auto kind = node.find("kind");
    value.origin = !kind ? Origin::Data
                         : read_choice<Origin>(*kind, {{"data", Origin::Data},
                                                       {"parameter", Origin::Parameter},
                                                       {"state", Origin::State},
                                                       {"gradient", Origin::Gradient}});
    value.persistent = value.origin == Origin::Parameter || value.origin == Origin::State;
  }

  Op read_op(Node node) {
    Op op{.name = std::string(node["op"].string()),
          .metadata = read_metadata(node),
          .body = unknown_keys(node),
          .source = {file_.keep(node.text(JsonStyle::OneLine))}};
    const std::vector<Node> operands = node.items("in");
    op.operands.reserve(operands.size());
    for (const Node operand : operands) op.operands.push_back(operand.is_null() ? kNone : use(operand));
    for (const Node result : node.items("out")) op.results.push_back(define(result));
    if (const auto facts = node.find("facts")) op.facts = read_facts(*facts);
    if (const auto attributes = node.find("attrs")) {
      op.attributes.reserve(attributes->size());
      for (const auto& [name, value] : attributes->members())
        op.attributes.push_back({std::string(name), value.value()});
    }
    op.source.fingerprint = fingerprint(program_, op);
    op.source.facts_fingerprint = fingerprint(op.facts);
    return op;
  }

  [[nodiscard]] auto is_named(std::string_view name) const {
    return [this, name](ValueId value) { return program_.values[value].name == name; };
  }

  [[nodiscard]] ValueId use(Node name) const {
    const auto known = ids_.find(std::hash<std::string_view>()(name.string()), is_named(name.string()));
    if (!known) name.fail("'{}' is not defined before this point", name.string());
    return *known;
  }

  ValueId define(Node node) {
    const Node name = node["name"];
    if (name.string().empty()) name.fail("a name must not be empty");
    const auto value = static_cast<ValueId>(program_.values.size());
    if (ids_.insert(std::hash<std::string_view>()(name.string()), is_named(name.string()), value) != value)
      name.fail("'{}' is defined twice", name.string());
    const TypeId type = read_type(node["type"]);
    program_.values.push_back({.name = std::string(name.string()), .type = type, .sized = type});
    if (read_newer_key<bool>(node, "on_host")) program_.values.back().placement = Placement::Host;
    return value;
  }

  TypeId read_type(Node node) {
    const std::string text(node.string());
    if (const auto known = types_.find(text); known != types_.end()) return known->second;
    return types_[text] = node.locate([&] { return program_.types.intern(parse_type(text)); });
  }

  OpList& file_;
  Program program_;
  IdSet ids_;
  std::unordered_map<std::string, TypeId> types_;
};

}  // namespace

Program read_graphopt_json(OpList& file) {
  const Node root = file.frame();
  const std::string_view format = root["format"].string();
  if (format == "graphopt-split")
    fail("this is the manifest of a split; give one of the programs that it names");
  if (format == "graphopt-profile") fail("this is a profile; give it to --profile");
  if (format != "graphopt") root["format"].fail("expected \"graphopt\"");
  const std::int64_t version = root["version"].integer();
  if (version != kGraphoptJsonVersion) {
    root["version"].fail("this release reads version {} of the format, not {}{}", kGraphoptJsonVersion,
                         version, version > kGraphoptJsonVersion ? "; upgrade graphopt" : "");
  }
  Program program = GraphoptReader(file).read();
  program.envelope = {
      .format = Format::Graphopt, .version = version, .json = root.text(JsonStyle::Compact, root["ops"])};
  program.envelope.card = read_newer_key<std::string>(root, "card");
  return program;
}

}  // namespace graphopt
