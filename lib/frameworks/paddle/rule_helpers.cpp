// What the rules of several op families share.

#include <cmath>

#include "frameworks/paddle/paddle.hpp"

namespace graphopt::paddle {

GradientRule first_gradient(const FirstGradient& rule) {
  return [=](const GradientCall& call) {
    return std::vector{
        rule(call.builder, call.op, call.of_result(0), call.builder.program().type_of(call.op.operands[0]))};
  };
}

std::optional<double> constant_number(const OpContext& call, ValueId value) {
  const Op* op = call.producer(value);
  const auto* number = op != nullptr && op->name == "pd_op.full" ? op->find<double>("value") : nullptr;
  return number == nullptr ? std::nullopt : std::optional(*number);
}

Integers constant_integers(const OpContext& call, Slot operand) {
  const ValueId value = call.op.operands[operand];
  if (const auto number = constant_number(call, value); number && std::abs(*number) < 0x1p24)
    return {static_cast<std::int64_t>(*number)};
  return call.producer(value) == nullptr ? Integers() : call.producer(value)->get("value", Integers());
}

View named(const Lowering& call, std::string_view operand) {
  return call.optional(framework().ops.at(call.op.name).signature->operand(operand));
}

View channels_first(const Lowering& call, const View& view) {
  const std::string format = call.text("data_format");
  return view && view.rank > 2 && format.ends_with('C') ? view.moved(-1, 1) : view;
}

void store_gradient(Lowering& call, const View& result, F terms, const View& like) {
  if (!result) return;
  result.shape() == like.shape() ? call.emit.assign(result, terms) : call.emit.sum({{result, terms}});
}

double element_count(const Type& type) { return static_cast<double>(type.elements()); }

double axis_size(const Type& type, std::size_t axis) {
  return axis < type.dims.size() ? static_cast<double>(std::max<std::int64_t>(type.dims[axis], 1)) : 1;
}

const Type& operand_type(const OpContext& call, std::initializer_list<std::string_view> names) {
  const auto* name =
      std::ranges::find_if(names, [&](std::string_view each) { return call.operand(each) != kNone; });
  return call.type(name == names.end() ? kNone : call.operand(*name));
}

const Type& output_type(const OpContext& call) {
  return call.op.facts.kind == OpKind::Gradient ? operand_type(call, {"out_grad", "output_grad"})
                                                : call.type(call.op.results[0]);
}

}  // namespace graphopt::paddle
