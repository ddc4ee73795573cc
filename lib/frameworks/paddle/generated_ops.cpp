// Default records from the generated table. op_table.inc marks operands and results with a sign:
//
//     x~     only its shape is needed        out=0   shares the storage of operand 0
//     x!     written in place                out<0   is built over operand 0 if that dies here
//     mean+  a running statistic             out?    may be left unallocated
//                                            out@0   has the shape of operand 0
//
// A gradient op names its operands after the forward op's: `x` and `out` are that op's, and `out_grad` is the
// gradient of `out`.

#include "frameworks/paddle/paddle.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace graphopt::paddle {
namespace {

struct OpRow {
  std::string_view name;
  Effect effect;
  OpKind kind;
  Fusion fusion;
  std::string_view operands;
  std::string_view results;
  const char* gradient_attributes = nullptr;  ///< One that ends in `:wide` has 64 bits in the gradient op.
};

// NOLINTNEXTLINE(modernize-avoid-c-arrays): the generated file decides the length
constexpr OpRow kOpRows[] = {
#include "frameworks/paddle/op_table.inc"
};

std::string_view without(std::string_view name, std::string_view suffix) {
  return name.substr(0, name.size() - (name.ends_with(suffix) ? suffix.size() : 0));
}

Slot operand_after(std::string_view word, char sign) {
  if (word.find(sign) == std::string_view::npos) return kNone;
  const std::string_view rest = word.substr(word.find(sign) + 1);
  return static_cast<Slot>(parse_integer(rest.substr(0, rest.find_first_of("=<?"))).value_or(0));
}

void add_definition(const OpRow& row, OpRecord& record) {
  Signature& signature = record.signature.emplace(Signature{.gradient_attributes = row.gradient_attributes});
  Facts& facts = record.facts;
  if (facts.effect == Effect::Unknown) facts.effect = row.effect;
  if (facts.kind == OpKind::Other) facts.kind = row.kind;
  if (facts.fusion == Fusion::Other) facts.fusion = row.fusion;
  for (const std::string_view word : split(row.operands, ' ')) {
    const auto slot = static_cast<Slot>(signature.operands.size());
    if (word.ends_with('~')) facts.shape_only.push_back(slot);
    if (word.ends_with('!') || word.ends_with('+')) facts.writes.push_back(slot);
    if (word.ends_with('+')) facts.statistics.push_back(slot);
    signature.operands.push_back(trim(word, "~!+"));
  }
  for (const std::string_view word : split(row.results, ' ')) {
    const auto slot = static_cast<Slot>(signature.results.size());
    const std::string_view name = signature.results.emplace_back(word.substr(0, word.find_first_of("@=<?")));
    const Slot primal = name.ends_with("_grad") ? signature.operand(without(name, "_grad")) : kNone;
    if (primal != kNone) signature.shaped_like.push_back({slot, primal});
    if (word.ends_with('?')) facts.unreliable.push_back(slot);
    if (const Slot like = operand_after(word, '@'); like != kNone)
      signature.shaped_like.push_back({slot, like});
    if (const Slot shared = operand_after(word, '='); shared != kNone) facts.views.push_back({slot, shared});
    if (const Slot reused = operand_after(word, '<'); reused != kNone) facts.reuses.push_back({slot, reused});
  }
  for (const auto& [parameter, gradient] : {std::pair{"param", "grad"}, std::pair{"params", "grads"}}) {
    const Update update{signature.operand(parameter), signature.operand(gradient)};
    if (update.gradient != kNone && std::ranges::count(facts.writes, update.parameter) > 0)
      facts.update = update;
  }
  facts.commutes = facts.commutes && facts.writes.empty();
  if (facts.update && record.read_step == nullptr) record.read_step = read_any_optimizer;
}

/// The gradient of each of a product's two factors costs as much as the product.
double gradient_cost_ratio(const OpContext& call) {
  if (call.op.name.find("qkvpacked") != std::string::npos) return 2;  // one result holds all the gradients
  const auto is_computed = [&](ValueId result) { return call.type(result).is_tensor(); };
  return std::min(static_cast<double>(std::ranges::count_if(call.op.results, is_computed)), 2.0);
}

/// `add_` takes its missing rules from `add`, and `matmul_grad` its cost and its tiling from `matmul`.
void inherit_rules(OpTable& ops, std::string_view name) {
  const auto find = [&](std::string_view other) { return ops.find(std::string("pd_op.").append(other)); };
  const std::string_view stem = without(name, "_");
  OpRecord& record = ops[name];
  if (const OpRecord* plain = stem == name ? nullptr : find(stem)) {
    if (!record.shape) record.shape = plain->shape;
    if (!record.contents) record.contents = plain->contents;
    if (!record.flops) record.flops = plain->flops;
    if (record.scratch == nullptr) record.scratch = plain->scratch;
    if (record.workspace == nullptr) record.workspace = plain->workspace;
    if (!record.gradient) record.gradient = plain->gradient;
    if (!record.tiling) record.tiling = plain->tiling;
    if (!record.lower) record.lower = plain->lower;
    if (plain->signature) record.signature->gradient_attributes = plain->signature->gradient_attributes;
  }
  const OpRecord* forward =
      stem.ends_with("_grad") ? find(without(without(stem, "_grad"), "_double")) : nullptr;
  if (forward != nullptr && !record.tiling && !stem.ends_with("_double_grad"))
    record.tiling = forward->tiling;
  if (forward != nullptr && forward->flops && !record.flops)
    record.flops = [forward](const OpContext& call) {
      return forward->flops(call) * gradient_cost_ratio(call);
    };

  if (stem.ends_with("_like")) {
    record.differentiable.emplace();
  } else if (record.signature->gradient_attributes != nullptr) {
    if (!record.gradient) record.gradient = call_gradient_op;
    record.differentiable.emplace();
    for (const std::string_view result : find(std::string(stem) + "_grad")->signature->results)
      record.differentiable->push_back(record.signature->operand(without(result, "_grad")));
  } else if (record.gradient) {
    record.differentiable = std::vector<Slot>{0};
  }
}

std::vector<Attribute> gradient_attributes(const Op& op, std::string_view names) {
  std::vector<Attribute> attributes;
  for (const std::string_view word : split(names, ' ')) {
    const std::string name(without(word, ":wide"));
    if (const Attribute* own = op.attribute(name)) {
      std::string& type = attributes.emplace_back(*own).type;
      if (const std::size_t bits = type.find("32"); word != name && bits != std::string::npos)
        type.replace(bits, 2, "64");
    } else if (name == "activation_grad") {
      // The gradient op's own activation is that of the layer before.
      if (op.get<std::string>("activation", "none") != "none")
        fail("{} has no gradient with an activation", op.name);
      attributes.push_back(pir::string("activation_grad", "none"));
    } else if (name == "axis" || name == "reduce_all") {
      attributes.push_back(name == "axis" ? pir::int32("axis", -1) : pir::boolean("reduce_all", false));
    }
  }
  return attributes;
}

}  // namespace

void add_generated_defaults(OpTable& ops) {
  for (const OpRow& row : kOpRows) add_definition(row, ops[row.name]);
  for (const OpRow& row : kOpRows) inherit_rules(ops, row.name);
}

std::vector<ValueId> call_gradient_op(const GradientCall& call) {
  const auto& [builder, op, wanted, of_result] = call;
  const std::string name = std::string(without(brief_op_name(op.name), "_")) + "_grad";
  const Signature& forward = *framework().ops.at(op.name).signature;
  const Signature& backward = *framework().ops.at("pd_op." + name).signature;
  std::vector<ValueId> operands;
  for (const std::string_view operand : backward.operands) {
    if (const Slot slot = forward.operand(operand); slot != kNone) {
      operands.push_back(op.operands[slot]);
    } else if (const Slot result = forward.result(operand == "x_shape" ? "xshape" : operand);
               result != kNone) {
      const bool is_absent = builder.program().type_of(op.results[result]).kind == Type::Kind::Absent;
      operands.push_back(is_absent ? kNone : op.results[result]);
    } else {
      operands.push_back(of_result(forward.result(without(operand, "_grad"))));
    }
  }
  std::vector<Slot> slots;
  std::vector<Type> types;
  for (const std::string_view result : backward.results) {
    slots.push_back(forward.operand(without(result, "_grad")));
    types.push_back(wanted[slots.back()] ? builder.program().type_of(op.operands[slots.back()]) : Type());
  }
  const std::vector<ValueId> results =
      emit_all(builder, name, operands, gradient_attributes(op, forward.gradient_attributes), types);
  std::vector<ValueId> gradients(op.operands.size(), kNone);
  for (std::size_t i = 0; i < slots.size(); ++i) gradients[slots[i]] = wanted[slots[i]] ? results[i] : kNone;
  return gradients;
}

}  // namespace graphopt::paddle
