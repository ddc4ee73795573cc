#include <array>
#include <unordered_map>
#include <utility>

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

Slot read_slot(Node node) {
  if (node.integer() < 0 || node.integer() >= kNone) node.fail("{} is not a position", node.integer());
  return static_cast<Slot>(node.integer());
}

std::vector<Slot> read_slots(Node list) {
  std::vector<Slot> slots;
  for (const Node slot : list.items()) slots.push_back(read_slot(slot));
  return slots;
}

void read_effect(Node node, Facts& facts) {
  const auto is = [&](std::string_view key) {
    const auto flag = node.find(key);
    return flag && flag->boolean();
  };
  const bool random = is("random");
  const bool collective = is("collective");
  const auto pure = node.find("pure");
  if (pure) facts.effect = pure->boolean() ? Effect::Pure : Effect::Ordered;
  if (!random && !collective) return;
  if (facts.effect == Effect::Pure) pure->fail("a random or collective op is not pure");
  // An op that is both keeps its order against each kind.
  facts.effect = random && collective ? Effect::Ordered : (random ? Effect::Random : Effect::Collective);
}

// A fact that went unread, such as a write, would let a wrong rewrite be proved. Files that are older than
// `tf32` may have keys like it, so it and the later ones are not suggested.
void reject_if_misspelt(std::string_view key, Node value) {
  const std::string hint = suggestion(key, {kFactKeys.begin(), std::ranges::find(kFactKeys, "tf32")});
  if (!hint.empty()) value.fail("there is no such fact{}", hint);
}

KernelKind kernel_named(std::string_view name) {
  if (name == "unfolds") return KernelKind::Unfolds;
  return name == "reorders" ? KernelKind::Reorders : KernelKind::Unknown;
}

/// Whether a key of a result is read into its Value.
bool is_value_key(std::string_view key, Node value) {
  if (key == "gpu") return std::holds_alternative<std::int64_t>(value.value());
  if (key == "origin") return std::holds_alternative<std::string>(value.value());
  return key == "name" || key == "type" || (key == "on_host" && value.compact() == "true");
}

// Members come in the order of their keys, so `selects` overrides `gradient`, and that overrides `copy`.
Facts read_facts(Node node) {
  Facts facts;
  read_effect(node, facts);
  for (const auto& [key, value] : node.members()) {
    if (std::ranges::count(kFactKeys, key) == 0) reject_if_misspelt(key, value);
    if (key == "writes") facts.writes = read_slots(value);
    if (key == "statistics") facts.statistics = read_slots(value);
    if (key == "next_statistics") facts.next_statistics = read_slots(value);
    if (key == "shape_only") facts.shape_only = read_slots(value);
    if (key == "update") facts.update = Update{read_slot(value["parameter"]), read_slot(value["gradient"])};
    if (key == "replayable") facts.replayable = facts.effect == Effect::Random && value.boolean();
    if (key == "generator_bytes") facts.generator_bytes = read_slot(value);
    if (key == "generator") facts.generator = read_slot(value);
    if (key == "copy" && value.boolean() && facts.effect == Effect::Pure) facts.kind = OpKind::Copy;
    if (key == "gradient" && value.boolean()) facts.kind = OpKind::Gradient;
    if (key == "selects" && value.boolean()) facts.kind = OpKind::Select;
    if (key == "tf32") facts.uses_tf32 = read_newer_key<bool>(node, key);
    if (key == "kernel") facts.kernel = kernel_named(read_newer_key<std::string>(node, key));
    if (key == "flops") facts.flops = value.amount();
    if (key == "bytes") facts.bytes = value.amount();
    if (key == "seconds") facts.seconds = value.amount();
    if (key == "fusion")
      facts.fusion = read_choice<Fusion>(
          value, {{"fusible", Fusion::Fusible}, {"constant", Fusion::Constant}, {"heavy", Fusion::Heavy}});
  }
  if (facts.kind == OpKind::Copy && !facts.writes.empty()) facts.kind = OpKind::Other;
  for (const Node view : node.items("views"))
    facts.views.push_back({read_slot(view["result"]), read_slot(view["operand"])});
  for (const Node reuse : node.items("reuses"))
    facts.reuses.push_back({read_slot(reuse["result"]), read_slot(reuse["operand"])});
  for (const Node order : node.items("dim_orders")) facts.dim_orders.push_back(order.integers());
  return facts;
}

/// False if `key` is no metadata.
bool read_metadata(std::string_view key, Node value, Metadata& metadata) {
  constexpr std::array<std::string_view, 7> kKeys{"scope", "source",     "mesh", "segment",
                                                  "keep",  "recomputed", "phase"};
  if (key == "scope") metadata.scope = value.string();
  if (key == "source") metadata.source = value.string();
  if (key == "mesh") metadata.mesh = value.string();
  if (key == "segment") metadata.segment = value.integer();
  if (key == "keep") metadata.keep = value.boolean();
  if (key == "recomputed") metadata.recomputed = value.boolean();
  if (key == "phase")
    metadata.phase = read_choice<Phase>(
        value, {{"forward", Phase::Forward}, {"backward", Phase::Backward}, {"update", Phase::Update}});
  return std::ranges::count(kKeys, key) > 0;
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
    program_.example_bindings = program_.bindings;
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
    Op op{.name = std::string(node["op"].string()), .source = {file_.keep(node.text(JsonStyle::OneLine))}};
    // A key that graphopt does not know might change what the op computes, so it goes to `body` for the
    // proof.
    for (const auto& [key, value] : node.members()) {
      const bool is_known = key == "op" || key == "in" || key == "out" || key == "attrs" || key == "facts";
      if (!is_known && !read_metadata(key, value, op.metadata))
        op.body += fmt::format("{}={} ", json_string(key), value.compact());
    }
    const std::vector<Node> operands = node.items("in");
    op.operands.reserve(operands.size());
    for (const Node operand : operands) op.operands.push_back(operand.is_null() ? kNone : use(operand));
    for (const Node result : node.items("out")) {
      for (const auto& [key, value] : result.size() > 2 ? result.members() : std::vector<Member>()) {
        if (!is_value_key(key, value))
          op.body += fmt::format("{}.{}={} ", op.results.size(), json_string(key), value.compact());
      }
      op.results.push_back(define(result));
      program_.values.back().original = read_newer_key<std::string>(result, "origin");
    }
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
    const auto gpu = read_newer_key<std::int64_t>(node, "gpu");
    if (gpu < 0 || std::cmp_greater_equal(gpu, GpuSet().size()))
      node["gpu"].fail("{} is not from 0 to {}", gpu, GpuSet().size() - 1);
    program_.values.back().gpu = static_cast<Gpu>(gpu);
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
