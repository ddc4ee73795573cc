#include "frameworks/aten/arguments.hpp"

#include "support/text.hpp"

namespace graphopt::aten {

using kernels::Index;

std::vector<std::string> items_of(const Lowering& call, std::string_view name) {
  const Attribute* list = call.attribute(name);
  if (list == nullptr) return {};
  const std::vector<std::string_view> items = split(trim(list->json, "[]"), ',');
  return {items.begin(), items.end()};
}

kernels::Formula tensor_or_number(const Lowering& call, Slot slot, std::string_view name) {
  const Attribute* attribute = call.attribute(name);
  if (attribute != nullptr && attribute->json != "{}") return call.real(name);
  if (!call.operand(slot).view) return call.number(slot);
  return call.in(slot);
}

Index size_argument(const Lowering& call, std::string_view name, Slot& slot, std::optional<Index> fallback) {
  const Attribute* attribute = call.attribute(name);
  if (attribute != nullptr && attribute->json == "{}") return kernels::convert<Index>(call.number(slot++));
  return call.integer(name, fallback);
}

kernels::View slice_of(const Lowering& call, const kernels::View& view, Slot next_operand) {
  const Index axis = call.integer("dim", 0);
  const Index size = view.dim(axis);
  const auto position = [&](std::string_view name, Index fallback) {
    const Index given = size_argument(call, name, next_operand, fallback);
    return std::clamp<Index>(given < 0 ? given + size : given, 0, size);
  };
  const Index start = position("start", 0);
  const Index length = std::max(start, position("end", size)) - start;
  const Index step = std::clamp<Index>(size_argument(call, "step", next_operand, 1), 0, size + 1);
  return view.sliced(axis, start, step == 0 ? 0 : (length + step - 1) / step, step);
}

void add_rule(LoweringRules& rules, std::initializer_list<std::string_view> names, const LoweringRule& rule) {
  for (const std::string_view name : names)
    rules[std::string("aten.").append(name) + (name.find('.') == std::string_view::npos ? ".default" : "")] =
        rule;
}

}  // namespace graphopt::aten
