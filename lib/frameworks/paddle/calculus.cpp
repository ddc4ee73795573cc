// Gradients in Paddle's own gradient ops. Such an op names its operands after the forward op's: `x` and `out`
// are that op's, and `out_grad` is the gradient of `out`.

#include <map>

#include <fmt/format.h>

#include "formats/pir_attributes.hpp"
#include "frameworks/paddle/op_table.hpp"
#include "frameworks/paddle/paddle.hpp"
#include "support/text.hpp"

namespace graphopt::paddle {
namespace {

constexpr std::string_view kSuffix = "_grad";

struct GradientRow {
  std::string_view op;
  std::string_view attributes;  ///< Of its gradient op.
};

// NOLINTNEXTLINE(modernize-avoid-c-arrays): the generated file decides the length
constexpr GradientRow kGradientRows[] = {
#include "frameworks/paddle/gradient_table.inc"
};

/// An op that works in place has the rule of the one that does not.
std::string_view stem_of(const Op& op) { return trim(short_name(op.name), "_"); }

const GradientRow* find_row(const Op& op) {
  const auto* row = std::ranges::lower_bound(kGradientRows, stem_of(op), {}, &GradientRow::op);
  return row != std::end(kGradientRows) && row->op == stem_of(op) ? row : nullptr;
}

std::string gradient_name(const Op& op) { return fmt::format("pd_op.{}{}", stem_of(op), kSuffix); }
std::string_view without_suffix(std::string_view name) {
  return name.substr(0, name.size() - kSuffix.size());
}

std::vector<Attribute> attributes_for(const Op& op, std::string_view names) {
  std::vector<Attribute> attributes;
  for (const std::string_view word : split(names, ' ')) {
    const std::string name(word.substr(0, word.find(':')));
    const auto own = std::ranges::find(op.attributes, name, &Attribute::name);
    if (own != op.attributes.end()) {
      attributes.push_back(word.ends_with(":wide") ? pir::widened(*own) : *own);
    } else if (name == "axis" || name == "reduce_all") {
      attributes.push_back(name == "axis" ? pir::int32(name, -1) : pir::boolean(name, false));
    }
  }
  return attributes;
}

std::vector<ValueId> call_gradient_op(Builder& builder, const Op& op, const GradientRow& row,
                                      std::vector<bool> wanted,
                                      const std::function<ValueId(Slot)>& of_result) {
  const Definition& forward = *find_definition(op.name);
  const Definition& backward = *find_definition(gradient_name(op));
  std::vector<ValueId> operands;
  for (const std::string_view name : backward.operands) {
    if (const Slot slot = forward.operand(name); slot != kNone) {
      operands.push_back(op.operands[slot]);
    } else if (const Slot result = forward.result(name == "x_shape" ? "xshape" : name); result != kNone) {
      const bool is_absent = builder.program().type_of(op.results[result]).kind == Type::Kind::Absent;
      operands.push_back(is_absent ? kNone : op.results[result]);
    } else {
      operands.push_back(of_result(forward.result(without_suffix(name))));
    }
  }
  // The kernels of these norms find both gradients or neither.
  if (stem_of(op) == "batch_norm" || stem_of(op) == "instance_norm") {
    const Slot scale = forward.operand("scale");
    wanted[scale] = wanted[scale + 1] = (wanted[scale] || wanted[scale + 1]) && op.operands[scale] != kNone &&
                                        op.operands[scale + 1] != kNone;
  }
  std::vector<Slot> slots;
  std::vector<TypeId> types;
  for (const std::string_view name : backward.results) {
    slots.push_back(forward.operand(without_suffix(name)));
    types.push_back(wanted[slots.back()] ? builder.program().values[op.operands[slots.back()]].type
                                         : builder.intern({}));
  }
  const std::vector<ValueId> results =
      builder.create(gradient_name(op), operands, attributes_for(op, row.attributes), types);
  std::vector<ValueId> gradients(op.operands.size(), kNone);
  for (std::size_t i = 0; i < slots.size(); ++i) gradients[slots[i]] = wanted[slots[i]] ? results[i] : kNone;
  return gradients;
}

// Paddle defines these gradients as calls of ordinary ops. Each gives that of operand 0, whose type is
// `type`.
using Rule = ValueId (*)(Builder& builder, const Op& op, ValueId gradient, const Type& type);

ValueId pass_on(Builder& /*builder*/, const Op& /*op*/, ValueId gradient, const Type& /*type*/) {
  return gradient;
}

ValueId same_op(Builder& builder, const Op& op, ValueId gradient, const Type& type) {
  std::vector<ValueId> operands = op.operands;
  operands[0] = gradient;
  return emit(builder, stem_of(op), operands, attributes_for(op, "axis"), type);
}

const std::map<std::string_view, Rule>& plain_rules() {
  static const std::map<std::string_view, Rule> kRules{
      {"assign", pass_on},
      {"share_data", pass_on},
      {"flip", same_op},
      {"cast", [](Builder& builder, const Op&, ValueId gradient,
                  const Type& type) { return arithmetic().cast(builder, gradient, type.element); }},
      {"sign", [](Builder& builder, const Op&, ValueId gradient,
                  const Type&) { return arithmetic().full_like(builder, gradient, 0); }},
      {"scale", [](Builder& builder, const Op& op, ValueId gradient,
                   const Type& type) { return emit_scale(builder, gradient, op.operands[1], type); }},
      {"add_n",
       [](Builder& builder, const Op&, ValueId gradient, const Type& type) {
         return emit_tuple(builder, std::vector(type.members.size(), gradient));
       }},
      {"split_with_num",
       [](Builder& builder, const Op& op, ValueId gradient, const Type& type) {
         return emit(builder, "concat", {gradient, op.operands[1]}, {}, type);
       }},
      {"unbind", [](Builder& builder, const Op& op, ValueId gradient, const Type& type) {
         return emit(builder, "stack", {gradient}, attributes_for(op, "axis"), type);
       }}};
  return kRules;
}

class PaddleCalculus final : public GradientRules {
 public:
  [[nodiscard]] std::optional<std::vector<Slot>> differentiable_operands(const Op& op) const override {
    const Definition* forward = find_definition(op.name);
    if (forward == nullptr || op.operands.size() != forward->operands.size() ||
        op.results.size() != forward->results.size())
      return std::nullopt;
    if (stem_of(op).ends_with("_like")) return std::vector<Slot>{};
    if (plain_rules().contains(stem_of(op))) return std::vector<Slot>{0};
    if (find_row(op) == nullptr) return std::nullopt;
    std::vector<Slot> slots;
    for (const std::string_view name : find_definition(gradient_name(op))->results)
      slots.push_back(forward->operand(without_suffix(name)));
    return slots;
  }

  std::vector<ValueId> pull_back(Builder& builder, const Op& op, const std::vector<bool>& wanted,
                                 const std::function<ValueId(Slot)>& of_result) const override {
    const OpId first = builder.program().op_count();
    std::vector<ValueId> gradients(op.operands.size(), kNone);
    if (const auto rule = plain_rules().find(stem_of(op)); rule != plain_rules().end()) {
      gradients[0] = rule->second(builder, op, of_result(0), builder.program().type_of(op.operands[0]));
    } else {
      gradients = call_gradient_op(builder, op, *find_row(op), wanted, of_result);
    }
    for (OpId id = first; id < builder.program().op_count(); ++id) {
      for (Attribute& scope : attributes_for(op, "struct_name")) builder.op(id).set(std::move(scope));
    }
    return gradients;
  }

  ValueId sum(Builder& builder, ValueId first, ValueId second) const override {
    return emit(builder, "add_n", {emit_tuple(builder, {first, second})}, {},
                builder.program().type_of(first));
  }

  ValueId pack(Builder& builder, const std::vector<ValueId>& members) const override {
    return emit_tuple(builder, members);
  }

  std::vector<ValueId> unpack(Builder& builder, ValueId tuple) const override {
    const Op& last = builder.program().ops.back();
    if (last.name == "builtin.combine" && last.results[0] == tuple) return last.operands;
    std::vector<TypeId> types;
    for (const Type& member : builder.program().type_of(tuple).members)
      types.push_back(builder.intern(member));
    return builder.create("builtin.split", {tuple}, {}, types);
  }

  void append_update(Builder& builder, const OptimizerSettings& settings,
                     std::vector<Trainable> trainables) const override {
    paddle::append_update(builder, settings, std::move(trainables));
  }
};

}  // namespace

const GradientRules& calculus() {
  static const PaddleCalculus kCalculus;
  return kCalculus;
}

}  // namespace graphopt::paddle
