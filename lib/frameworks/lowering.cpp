#include "frameworks/lowering.hpp"

#include <fmt/ranges.h>

#include "ir/error.hpp"

namespace graphopt {

using kernels::Dims;
using kernels::Index;
using kernels::View;

const Lowered& Lowering::operand(Slot slot) const {
  if (slot >= op.operands.size() || op.operands[slot] == kNone) fail("it has no operand {}", slot);
  return values_[op.operands[slot]];
}

View Lowering::optional(Slot slot) const {
  if (slot >= op.operands.size() || op.operands[slot] == kNone || slot == op.facts.generator) return {};
  require(!operand(slot).is_padded, "an operand whose size depends on the data");
  return operand(slot).view;
}

View Lowering::in(Slot slot) const {
  const View view = optional(slot);
  if (!view) fail("its operand {} is missing, or is no tensor", slot);
  return view;
}

const std::vector<double>& Lowering::numbers(Slot slot) const {
  require(operand(slot).numbers.has_value(), fmt::format("an operand {} that is not a constant", slot));
  return *operand(slot).numbers;
}

double Lowering::number(Slot slot) const {
  if (numbers(slot).size() != 1) fail("its operand {} must be one number", slot);
  return numbers(slot)[0];
}

ValueId Lowering::result_id(Slot slot) const {
  if (slot >= op.results.size()) fail("it has no result {}", slot);
  return op.results[slot];
}

Lowered& Lowering::result(Slot slot) { return values_[result_id(slot)]; }
Dims Lowering::result_shape(Slot slot) const { return program_.sized_type_of(result_id(slot)).dims; }

View Lowering::out(Slot slot) {
  if (slot >= op.results.size() || !program_.type_of(op.results[slot]).is_tensor()) return {};
  View& view = result(slot).view;
  const Type& type = program_.sized_type_of(op.results[slot]);
  require(kernels::is_supported(type.element), name_of(type.element));
  require(!type.is_dynamic(), "a result whose size is not known beforehand");
  const Dims order = slot < op.facts.dim_orders.size() ? op.facts.dim_orders[slot] : Dims{};
  if (!view) view = emit.allocate(kernels::Buffer::Region::Arena, type.element, type.dims, order);
  return view;
}

View Lowering::out_in_place(Slot slot) {
  if (slot < op.results.size() && reused_[op.results[slot]] != kNone && !result(slot).view) {
    const View& old = values_[reused_[op.results[slot]]].view;
    if (old && old.is_contiguous() && !values_[reused_[op.results[slot]]].is_padded)
      set(slot, old.reshaped(result_shape(slot)));
  }
  return out(slot);
}

View Lowering::padded_out(Slot slot, Index size) {
  const Type& type = program_.type_of(result_id(slot));
  if (!type.is_dynamic()) return out(slot);
  require(kernels::is_supported(type.element), name_of(type.element));
  result(slot) = {.view = emit.allocate(kernels::Buffer::Region::Arena, type.element, {size}),
                  .is_padded = true};
  return result(slot).view;
}

void Lowering::set(Slot slot, const View& view) {
  if (slot >= op.results.size() || !program_.type_of(op.results[slot]).is_tensor()) return;
  const Type& type = program_.sized_type_of(op.results[slot]);
  if (!view || view.element != type.element || view.shape() != type.dims)
    fail("its result {} is declared as {}, but comes to {}{}", slot, to_string(type), name_of(view.element),
         view.shape());
  result(slot).view = view;
}

void Lowering::set_numbers(const std::vector<double>& numbers) {
  result().numbers = numbers;
  const View view = out();
  if (!view || numbers.empty()) return;
  if (numbers.size() == 1) return emit.assign(view, numbers[0]);
  std::vector<Index> whole;
  for (const double number : numbers) whole.push_back(kernels::convert<Index>(number));
  emit.assign(view, emit.constant(whole));
}

View Lowering::stream() const {
  if (op.facts.generator == kNone) return {};
  return kernels::dense_view(operand(op.facts.generator).view.buffer, Element::I64, {});
}

const Attribute* Lowering::attribute(std::string_view name) const {
  const auto found = std::ranges::find(op.attributes, name, &Attribute::name);
  return found == op.attributes.end() || found->json == "null" ? nullptr : &*found;
}

double Lowering::real(std::string_view name, std::optional<double> fallback) const {
  if (const auto* number = op.find<double>(name)) return *number;
  if (const auto* number = op.find<Index>(name)) return static_cast<double>(*number);
  if (const auto* truth = op.find<bool>(name)) return *truth ? 1 : 0;
  const Attribute* other = attribute(name);
  if (other == nullptr && fallback) return *fallback;
  // Neither format can write these as numbers.
  const auto spells = [&](std::string_view a, std::string_view b) {
    return other != nullptr &&
           (other->json.find(a) != std::string::npos || other->json.find(b) != std::string::npos);
  };
  if (spells(R"("-inf")", R"("-INF")")) return -INFINITY;
  if (spells(R"("inf")", R"("INF")")) return INFINITY;
  if (spells(R"("nan")", R"("NAN")")) return NAN;
  fail("its attribute '{}' is missing, or is not a real number", name);
}

Index Lowering::integer(std::string_view name, std::optional<Index> fallback) const {
  if (const auto* number = op.find<Index>(name)) return *number;
  if (attribute(name) != nullptr || !fallback)
    fail("its attribute '{}' is missing, or is not a whole number", name);
  return *fallback;
}

void Lowering::require(bool holds, std::string_view form) {
  if (!holds) cannot_run("it has no kernel for {}", form);
}

const LoweringRule* find_lowering_rule(const Op& op) {
  static const LoweringRules kRules = [] {
    LoweringRules rules;
    for (const auto add : {aten::add_view_rules, aten::add_elementwise_rules, aten::add_layer_rules,
                           aten::add_indexing_rules, paddle::add_tensor_rules, paddle::add_layer_rules})
      add(rules);
    return rules;
  }();
  const auto found = kRules.find(op.name);
  return found == kRules.end() ? nullptr : &found->second;
}

}  // namespace graphopt
