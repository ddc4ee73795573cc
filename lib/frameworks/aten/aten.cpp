// A file declares the facts of its ATen ops. Records and ATen's naming conventions add what it leaves out, so
// that it cannot hide a write, a view or a draw from the proof.

#include "frameworks/aten/aten.hpp"

#include "formats/fingerprint.hpp"
#include "frameworks/aten/tiling.hpp"
#include "support/text.hpp"

namespace graphopt::aten {
namespace {

constexpr std::string_view kPrefix = "aten.";

/// `add_`, or `__iand__`.
bool works_in_place(std::string_view name) {
  return name.ends_with("__") ? name.starts_with("__i") : name.ends_with('_');
}

/// Whether an overload writes its results into its last operands.
bool is_out_overload(std::string_view overload) {
  static const std::vector<std::string_view> kNamedAfterResults = split(
      "out output grad_input values values_stable dim_values dim_max dim_min result sign inverse "
      "eigenvalues eigvals a L Q U X",
      ' ');
  return overload.ends_with("_out") || overload.starts_with("out_") || overload.starts_with("Out") ||
         std::ranges::count(kNamedAfterResults, overload) > 0;
}

bool has_operand(const Op& op, std::size_t slot) {
  return slot < op.operands.size() && op.operands[slot] != kNone;
}

// The bridge names an operand that occurs twice by its first slot, so values are compared, not slots.
void require_write(Op& op, std::size_t slot) {
  const auto is_same = [&](Slot other) {
    return has_operand(op, other) && op.operands[other] == op.operands[slot];
  };
  if (has_operand(op, slot) && std::ranges::none_of(op.facts.writes, is_same))
    derive_facts(op, [&](Facts& facts) { facts.writes.push_back(static_cast<Slot>(slot)); });
}

void require_view(Op& op, Slot result, std::size_t slot) {
  if (result >= op.results.size() || !has_operand(op, slot)) return;
  const Slot declared = op.facts.viewed_by(result);
  if (has_operand(op, declared) && op.operands[declared] == op.operands[slot]) return;
  derive_facts(op, [&](Facts& facts) {
    facts.views.erase_if([&](Alias view) { return view.result == result; });
    facts.views.push_back({result, static_cast<Slot>(slot)});
  });
}

void apply_naming_conventions(Op& op) {
  const std::string_view name = brief_op_name(op.name);
  const std::string_view overload = trim(std::string_view(op.name).substr(kPrefix.size() + name.size()), ".");
  if (works_in_place(name)) {
    const Attribute* list = op.attribute("self");  // of an op such as `_foreach_add_`
    const std::size_t count = list == nullptr ? 1 : list->value.items().size();
    for (std::size_t slot = 0; slot < count; ++slot) require_write(op, slot);
    require_view(op, 0, 0);
  } else if (is_out_overload(overload)) {
    const std::size_t count = std::clamp<std::size_t>(op.results.size(), 1, op.operands.size() + 1);
    for (Slot result = 0; result < count; ++result) {
      require_write(op, op.operands.size() - count + result);
      require_view(op, result, op.operands.size() - count + result);
    }
  }
}

void complete_facts(Op& op, const OpRecord* record) {
  const bool is_aten = op.name.starts_with(kPrefix);
  if (is_aten) apply_naming_conventions(op);
  const bool may_copy = record == nullptr ? !is_aten : record->may_copy || record->facts.kind == OpKind::Copy;
  if (op.facts.kind == OpKind::Copy && !may_copy)
    derive_facts(op, [](Facts& facts) { facts.kind = OpKind::Other; });
  if (record == nullptr) return;
  const Facts& known = record->facts;
  for (const Slot slot : known.writes) require_write(op, slot);
  for (Slot result = 0; !known.views.empty() && result < op.results.size(); ++result)
    require_view(op, result, known.views[0].operand);
  if (op.facts.effect == Effect::Pure &&
      (known.effect == Effect::Random || known.effect == Effect::Collective))
    derive_facts(op, [&](Facts& facts) { facts.effect = known.effect; });
  op.facts.commutes =
      known.commutes && op.operands.size() == 2 && op.attributes.empty() && op.facts.writes.empty();
}

void describe(Program& program, const std::vector<OpId>& producers) {
  const OpTable& ops = framework().ops;
  for (Op& op : program.ops) {
    const OpRecord* record = ops.find(op.name);
    complete_facts(op, record);
    if (record != nullptr && record->refine != nullptr)
      derive_facts(op, [&](Facts& facts) { record->refine({program, producers, op, *record}, facts); });
    for (Attribute& attribute : op.attributes)
      attribute.annotation |= op.facts.streams && attribute.name == "overlap";
  }
}

// These ops are written without facts, which `describe` gives them.
ValueId emit_copy(Builder& builder, ValueId value, Copy kind) {
  const ValueId result = builder.add_value_like(value, kind == Copy::ToHost ? "host" : "copy");
  Op op{.name = "graphopt.copy", .operands = {value}, .results = {result}};
  if (kind == Copy::ToHost || kind == Copy::ToDevice) {
    op.name = kind == Copy::ToHost ? "graphopt.to_host" : "graphopt.to_device";
    op.attributes = {{"overlap", true}};
  }
  builder.create(std::move(op));
  return result;
}

}  // namespace

void append(Builder& builder, Op op) {
  const OpRecord& record = framework().ops.at(op.name);
  op.facts.effect = record.facts.effect == Effect::Unknown ? Effect::Pure : record.facts.effect;
  op.facts.kind = record.facts.kind;
  op.facts.update = record.facts.update;
  complete_facts(op, &record);
  builder.create(std::move(op));
}

const Framework& framework() {
  static const OpTable kOps(
      "aten.", {add_elementwise_ops, add_activation_ops, add_filling_ops, add_view_ops, add_indexing_ops,
                add_reduction_ops, add_layer_ops, add_norm_ops, add_image_ops, add_attention_ops,
                add_graphopt_ops, add_tiling_families});
  static const Framework kAten{.ops = kOps,
                               .describe = describe,
                               .emit = emit_primitive,
                               .counts_on_host = true,
                               .remat = {.copy = emit_copy,
                                         .wait = "graphopt.wait",
                                         .save_generator = "graphopt.save_generator",
                                         .fetch = "graphopt.fetch",
                                         .store = "graphopt.store"},
                               .tiles = tiling::tile_ops()};
  return kAten;
}

}  // namespace graphopt::aten
