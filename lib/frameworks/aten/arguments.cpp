// ATen arguments that can be given in more than one way.

#include "frameworks/aten/aten.hpp"

namespace graphopt::aten {

using kernels::Index;

bool is_operand(const AttributeValue& value) {
  return std::holds_alternative<AttributeDict>(value) && std::get<AttributeDict>(value).empty();
}

bool is_operand(const Lowering& call, std::string_view attribute) {
  return call.attribute(attribute) != nullptr && is_operand(*call.attribute(attribute));
}

kernels::Formula tensor_or_number(const Lowering& call, Slot slot, std::string_view name) {
  if (call.attribute(name) != nullptr && !is_operand(call, name)) return call.real(name);
  if (!call.operand(slot).view) return call.number(slot);
  return call.in(slot);
}

Index size_argument(const Lowering& call, std::string_view name, Slot& slot, std::optional<Index> fallback) {
  return is_operand(call, name) ? kernels::convert<Index>(call.number(slot++)) : call.integer(name, fallback);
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

}  // namespace graphopt::aten
