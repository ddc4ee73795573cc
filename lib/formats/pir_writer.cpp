// Paddle writes compact JSON with sorted keys, so the same style gives its bytes.

#include <nlohmann/json.hpp>

#include "formats/fingerprint.hpp"
#include "formats/json_object.hpp"
#include "formats/pir.hpp"
#include "formats/pir_attributes.hpp"

namespace graphopt {
namespace {

/// Serializes the ops that were edited or added.
class PirOpWriter {
 public:
  explicit PirOpWriter(const Program& program)
      : program_(program), has_roles_(std::ranges::any_of(program.ops, pir::has_role)) {}

  std::string text_of(const Op& op) {
    const Node old = op_document_.parse(op.source.text.empty() ? "{}" : op.source.text.view());
    JsonObject json(kStyle, old);
    if (op.name == "builtin.parameter") return parameter_text(op, old, json);
    const std::vector<Node> operands = old.items("I");
    const std::vector<Node> results = old.items("O");
    const auto operand = [&](std::size_t i) { return use_of(op.operands[i], item_at(operands, i)).text(); };
    const auto result = [&](std::size_t i) { return result_text(op.results[i], item_at(results, i)); };
    json.set("#", json_string(compress_op_name(op.name)));
    json.set("A", attributes_text(pir::attributes_with_metadata(op, has_roles_), old.items("A")));
    json.set("I", json_list(kStyle, op.operands.size(), operand));
    json.set("O", json_list(kStyle, op.results.size(), result));
    Op flags;  // which are attributes with an item for each result
    for (const Node entry : old.items("OA")) flags.attributes.push_back(pir::read_attribute(entry));
    store_flag(op, "persistable", &Value::persistent, flags);
    store_flag(op, "stop_gradient", &Value::stops_gradient, flags);
    if (!flags.attributes.empty()) json.set("OA", attributes_text(flags.attributes, old.items("OA")));
    return json.text();
  }

 private:
  static constexpr JsonStyle kStyle = JsonStyle::Compact;

  [[nodiscard]] JsonObject use_of(ValueId id, std::optional<Node> old) const {
    JsonObject json(kStyle, old);
    json.set("%", std::to_string(id == kNone ? 0 : program_.values[id].number));
    return json;
  }

  std::string result_text(ValueId id, std::optional<Node> old) {
    const auto [type, is_new] = types_.try_emplace(program_.values[id].type);
    if (is_new) type->second = pir_type_text(program_.type_of(id));
    JsonObject json = use_of(id, old);
    json.set("TT", type->second);
    return json.text();
  }

  std::string attributes_text(const std::vector<Attribute>& attributes, const std::vector<Node>& old) {
    const std::string text = json_list(kStyle, attributes.size(), [&](std::size_t i) {
      const auto same =
          std::ranges::find(old, attributes[i].name, [](Node node) { return node["N"].string(); });
      JsonObject json(kStyle, item_at(old, static_cast<std::size_t>(same - old.begin())));
      json.set("N", json_string(attributes[i].name));
      json.set("AT", pir::tagged_json(attributes[i].value, attributes[i].type));
      return json.text();
    });
    return value_document_.parse(text).text(kStyle);  // for Paddle's spelling of real numbers
  }

  void store_flag(const Op& op, const char* name, bool Value::*flag, Op& flags) const {
    const AttributeList old = flags.get(name, AttributeList());
    AttributeList items;
    bool differs = !old.empty() && old.size() != op.results.size();
    for (std::size_t i = 0; i < op.results.size(); ++i) {
      const bool holds = program_.values[op.results[i]].*flag;
      items.emplace_back(holds);
      differs |= holds != (i < old.size() && old[i].real() == 1.0);
    }
    if (differs) flags.set({name, AttributeValue::list(std::move(items)), "0.a_bool[]"});
  }

  // A parameter has its name at A[3], and [persistable, stop_gradient, trainable] in OA.
  std::string parameter_text(const Op& op, Node old, JsonObject& json) {
    const auto items = [&](std::string_view key, std::size_t size) {
      AttributeList list = old.find(key) ? old[key].value().items() : AttributeList();
      list.resize(std::max(size, list.size()), std::int64_t{1});
      return list;
    };
    AttributeList attributes = items("A", 4);
    attributes[3] = op.get<std::string>("parameter_name", "");
    AttributeList flags = items("OA", 3);
    const bool stops = program_.values[op.results[0]].stops_gradient;
    flags[1] = std::int64_t{stops ? 1 : 0};
    if (!stops) flags[2] = std::int64_t{1};
    json.set("#", R"("p")");
    json.set("A", to_json(attributes));
    json.set("O", result_text(op.results[0], old.find("O")));
    json.set("OA", to_json(flags));
    return json.text();
  }

  const Program& program_;
  bool has_roles_;
  Document op_document_;
  Document value_document_;
  std::map<TypeId, std::string> types_;
};

}  // namespace

std::vector<std::string> pir_op_texts(const Program& program) {
  PirOpWriter writer(program);
  std::vector<std::string> texts;
  texts.reserve(program.ops.size());
  for (const Op& op : program.ops) texts.push_back(with_loadable_nans(writer.text_of(op)));
  return texts;
}

void write_pir(const Program& program, const Sink& sink) {
  // The ops go in as text, at a marker that no JSON dump can hold otherwise.
  using Json = nlohmann::json;
  Json envelope = Json::parse(program.envelope.json);
  envelope["program"]["regions"][0]["blocks"][0]["ops"].push_back(Json(Json::value_t::discarded));
  const std::string frame = envelope.dump();
  constexpr std::string_view kBefore = R"("ops":[)";
  constexpr std::string_view kMarker = "<discarded>";
  const std::size_t at = frame.find(fmt::format("{}{}", kBefore, kMarker)) + kBefore.size();

  std::vector<bool> is_edited;
  for (const Op& op : program.ops)
    is_edited.push_back(op.source.text.empty() || op.source.fingerprint != fingerprint(program, op));
  // An untouched program comes back byte for byte, even with NaNs that Paddle cannot load.
  std::optional<PirOpWriter> writer;
  if (std::ranges::count(is_edited, true) > 0) writer.emplace(program);
  const bool is_indented = program.envelope.indent >= 0;
  std::string text = frame.substr(0, at);
  for (OpId id = 0; id < program.op_count(); ++id) {
    const Op& op = program.ops[id];
    if (id > 0) text += ',';
    std::string line = is_edited[id] ? writer->text_of(op) : std::string(op.source.text.view());
    if (writer) line = with_loadable_nans(std::move(line));
    text += line;
    if (is_indented || text.size() < 1 << 16) continue;
    sink(text);
    text.clear();
  }
  text += frame.substr(at + kMarker.size());
  sink((is_indented ? Json::parse(text).dump(program.envelope.indent) : text) +
       (program.envelope.ends_in_newline ? "\n" : ""));
}

}  // namespace graphopt
