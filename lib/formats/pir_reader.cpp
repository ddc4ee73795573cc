#include <unordered_map>

#include "formats/fingerprint.hpp"
#include "formats/pir.hpp"
#include "formats/pir_attributes.hpp"

namespace graphopt {
namespace {

constexpr std::int64_t kMostValueId = std::int64_t{1} << 53;  // leaves room to number new values

// A parameter's one result is an object; other ops have a list.
std::vector<Node> result_nodes(Node op) {
  return op["#"].string() == "p" ? std::vector{op["O"]} : op.items("O");
}

class PirReader {
 public:
  PirReader() : program_{.dialect = Dialect::Paddle, .envelope = {.format = Format::Pir}} {}

  Program read(OpList& file, Node block) && {
    program_.ops.reserve(file.size());
    program_.values.reserve(file.size());
    if (!block.items("args").empty()) block["args"].fail("the top block must have no arguments");
    file.for_each(block["ops"], [&](Node node) {
      Op& op = program_.ops.emplace_back(read_op(node, file.keep(node.compact())));
      op.source.fingerprint = fingerprint(program_, op);
    });
    return std::move(program_);
  }

  Program read_region(Node block, const Program& outer, const Op& owner) && {
    for (const Node argument : block.items("args"))
      declare_input(argument["#"].integer(), read_pir_type(argument["TT"]));
    for (const ValueId value : owner.captured)
      declare_input(outer.values[value].number, outer.type_of(value));
    for (const Node node : block.items("ops")) program_.ops.push_back(read_op(node, node.compact()));
    return std::move(program_);
  }

  void read_regions(Node regions, const Program& outer, Op& op) && {
    for (ValueId value = 0; value < outer.values.size(); ++value) ids_[outer.values[value].number] = value;
    LocalIds locals;
    op.body = with_loadable_nans(canonical_regions(regions, locals, op));
  }

 private:
  using LocalIds = std::unordered_map<std::int64_t, std::size_t>;

  void declare_input(std::int64_t number, const Type& type) {
    const auto value = static_cast<ValueId>(program_.values.size());
    const TypeId type_id = program_.types.intern(type);
    program_.values.push_back({.number = number, .type = type_id, .sized = type_id});
    ids_[number] = value;
    program_.ops.push_back({.name = "pd_op.data",
                            .results = {value},
                            .attributes = {pir::string("name", fmt::format("outer{}", value))}});
  }

  Op read_op(Node node, SharedText text) {
    Op op{.name = expand_op_name(node["#"].string()), .source = {std::move(text)}};
    for (const Node operand : node.items("I")) op.operands.push_back(use(operand["%"]));
    if (const auto regions = node.find("regions")) {
      LocalIds locals;
      op.body = with_loadable_nans(canonical_regions(*regions, locals, op));
    }
    for (const Node result : result_nodes(node)) op.results.push_back(define(result));
    if (node["#"].string() == "p") {
      op.attributes.push_back(pir::string("parameter_name", std::string(node["A"].item(3).string())));
      program_.values[op.results[0]].persistent = true;
      const std::vector<Node> flags = node.items("OA");  // persistable, stop_gradient, trainable
      const auto is = [&](std::size_t i, double flag) {
        return i < flags.size() && flags[i].value().real() == flag;
      };
      program_.values[op.results[0]].stops_gradient = is(1, 1) || is(2, 0);
      return op;
    }
    const std::vector<Node> attributes = node.items("A");
    op.attributes.reserve(attributes.size());
    for (const Node attribute : attributes) op.attributes.push_back(pir::read_attribute(attribute));
    op.metadata = pir::metadata_in_attributes(op);
    for (std::size_t i = 0; i < attributes.size(); ++i) {
      if (op.attributes[i].name == "op_dist_attr")
        op.metadata.mesh = attributes[i]["AT"]["D"].item(0).compact();
    }
    read_result_flags(node, op);
    return op;
  }

  void read_result_flags(Node node, const Op& op) {
    for (const Node flags : node.items("OA")) {
      const std::string_view name = flags["N"].string();
      if (name != "persistable" && name != "stop_gradient") continue;
      const std::vector<Node> items = flags["AT"].items("D");
      for (std::size_t i = 0; i < std::min(items.size(), op.results.size()); ++i) {
        Value& value = program_.values[op.results[i]];
        (name == "persistable" ? value.persistent : value.stops_gradient) = items[i]["D"].boolean();
      }
    }
  }

  ValueId use(Node id) {
    if (id.integer() == 0) return kNone;
    const auto known = ids_.find(id.integer());
    if (known == ids_.end()) id.fail("value %{} is not defined before this op", id.integer());
    return known->second;
  }

  std::int64_t note_number(Node id) {
    if (id.integer() > kMostValueId) id.fail("value id {} is too large", id.integer());
    program_.last_number = std::max(program_.last_number, id.integer());
    return id.integer();
  }

  ValueId define(Node result) {
    const std::int64_t number = note_number(result["%"]);
    const auto [known, is_new] = types_.try_emplace(result["TT"].compact());
    if (is_new) {
      const Type type = read_pir_type(result["TT"]);
      known->second = result.locate([&] { return program_.types.intern(type); });
    }
    const TypeId type_id = known->second;
    const auto value = static_cast<ValueId>(program_.values.size());
    program_.values.push_back({.number = number, .type = type_id, .sized = type_id});
    if (number != 0 && !ids_.emplace(number, value).second)
      result["%"].fail("value %{} is defined twice", number);
    return value;
  }

  // Regions with their values numbered in order of appearance, so that equal regions compare equal in any
  // file.
  std::string canonical_regions(Node regions, LocalIds& locals, Op& outer) {
    std::string text;
    for (const Node region : regions.items()) {
      text += "region{";
      for (const Node block : region.items("blocks")) {
        text += "block{";
        for (const Node argument : block.items("args")) {
          locals.emplace(argument["#"].integer(), locals.size());
          text += argument["TT"].compact();
        }
        for (const Node op : block.items("ops")) text += canonical_op(op, locals, outer);
        text += '}';
      }
      text += '}';
    }
    return text;
  }

  std::string canonical_op(Node node, LocalIds& locals, Op& outer) {
    const std::string name = expand_op_name(node["#"].string());
    if (std::ranges::count(outer.nested_ops, name) == 0) outer.nested_ops.push_back(name);
    std::string line = "op" + node["#"].compact();
    for (const Node operand : node.items("I")) (line += ' ') += canonical_use(operand["%"], locals, outer);
    if (const auto attributes = node.find("A")) line += attributes->compact();
    if (const auto regions = node.find("regions")) line += canonical_regions(*regions, locals, outer);
    for (const Node result : result_nodes(node)) {
      if (const std::int64_t number = note_number(result["%"]); number != 0)
        locals.emplace(number, locals.size());
      (line += "->") += result["TT"].compact();
    }
    return line += ';';
  }

  std::string canonical_use(Node id, const LocalIds& locals, Op& outer) {
    if (const auto local = locals.find(id.integer()); local != locals.end())
      return fmt::format("local {}", local->second);
    const ValueId value = use(id);
    if (value == kNone) return "absent";
    if (std::ranges::count(outer.captured, value) == 0) outer.captured.push_back(value);
    return fmt::format("outer {}", std::ranges::find(outer.captured, value) - outer.captured.begin());
  }

  Program program_;
  std::unordered_map<std::string, TypeId> types_;
  std::unordered_map<std::int64_t, ValueId> ids_;
};

Node only_item(Node list, std::string_view what) {
  if (list.items().size() != 1) list.fail("expected exactly one {}, found {}", what, list.items().size());
  return list.item(0);
}

}  // namespace

Program read_pir_region(const Program& program, const Op& op, std::size_t region) {
  Document document;
  const Node blocks = document.parse(op.source.text.view())["regions"].item(region)["blocks"];
  return PirReader().read_region(only_item(blocks, "block"), program, op);
}

void read_pir_regions(const Program& program, Op& op) {
  Document document;
  PirReader().read_regions(document.parse(op.source.text.view())["regions"], program, op);
}

Program read_pir(OpList& file) {
  const Node root = file.frame();
  const std::string_view text = file.text();
  if (const Node magic = root["base_code"]["magic"]; magic.string() != "pir") magic.fail("expected \"pir\"");
  const std::int64_t version = root["base_code"]["version"].integer();
  const Node region = only_item(root["program"]["regions"], "region");
  const Node block = only_item(region["blocks"], "block");
  Program program = PirReader().read(file, block);
  program.envelope = {.format = Format::Pir,
                      .version = version,
                      .json = root.text(JsonStyle::Compact, block["ops"]),
                      .ends_in_newline = text.ends_with('\n'),
                      .names_temporaries = false};
  // Paddle indents when it is asked for a readable file.
  const std::string_view opening = text.substr(0, text.find('"'));
  if (opening.find('\n', opening.find('{')) != std::string_view::npos) {
    program.envelope.indent = std::min(static_cast<int>(opening.size() - opening.rfind('\n') - 1), 8);
  }
  return program;
}

}  // namespace graphopt
