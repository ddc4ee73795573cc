#include "frameworks/paddle/output_origin.hpp"

#include <map>

#include "frameworks/paddle/paddle.hpp"
#include "support/text.hpp"

namespace graphopt::paddle {
namespace {

bool keeps_probabilities(const Program& program, const std::vector<OpId>& producers, const Op& op) {
  static const std::vector<std::string_view> kNames = split(
      "transpose reshape squeeze unsqueeze flatten cast assign share_data slice strided_slice gather flip "
      "concat stack "
      "split split_with_num unbind unstack combine mean clip nearest_interp bilinear_interp trilinear_interp",
      ' ');
  return std::ranges::count(kNames, stem_of(op)) > 0 || scales_by_one(program, producers, op);
}

/// The axis of result 0 that is `axis` of `operand`.
std::optional<std::int64_t> follow_axis(const Program& program, const Op& op, ValueId operand,
                                        std::int64_t axis) {
  const Type& from = program.type_of(operand);
  const Type& to = program.type_of(op.results[0]);
  const Integers& before = from.members.empty() ? from.dims : from.members[0].dims;
  const Integers& after = to.members.empty() ? to.dims : to.members[0].dims;
  if (axis >= std::ssize(before)) return std::nullopt;
  if (const Integers order = op.get("perm", Integers()); !order.empty()) {
    return std::ranges::find_if(
               order, [&](std::int64_t each) { return each == axis || each + std::ssize(order) == axis; }) -
           order.begin();
  }
  const std::int64_t classes = before[static_cast<std::size_t>(axis)];
  if (before.size() == after.size() && after[static_cast<std::size_t>(axis)] == classes) return axis;
  if (std::ranges::count(after, classes) != 1) return std::nullopt;
  return std::ranges::find(after, classes) - after.begin();
}

bool holds_real_numbers(const Type& type) {
  return type.is_tensor() ? is_float(type.element) : std::ranges::any_of(type.members, holds_real_numbers);
}

}  // namespace

bool scales_by_one(const Program& program, const std::vector<OpId>& producers, const Op& op) {
  const OpRecord* record = framework().ops.match(op);
  return record != nullptr && stem_of(op) == "scale" && op.get("bias", 1.0) == 0 &&
         constant_number({program, producers, op, *record}, op.operands[1]) == 1.0;
}

std::string_view stem_of(const Op& op) {
  return trim(std::string_view(op.name).substr(op.name.find('.') + 1), "_");
}

OutputOrigin find_output_origin(const Program& program, ValueId output) {
  const std::vector<OpId> producers = program.producers();
  std::map<ValueId, OutputOrigin> origins;
  std::vector<bool> is_constant(program.values.size());
  for (OpId id = 0; id < program.op_count(); ++id) {
    const Op& op = program.ops[id];
    std::vector<ValueId> sources;
    op.for_each_use([&](Slot slot, ValueId value) {
      if (op.facts.reads_contents(slot) && !is_constant[value] && holds_real_numbers(program.type_of(value)))
        sources.push_back(value);
    });
    for (const ValueId result : op.results)
      is_constant[result] = sources.empty() && op.facts.effect == Effect::Pure;
    if (sources.empty() || op.results.empty()) continue;
    OutputOrigin origin;
    if (stem_of(op) == "softmax" || stem_of(op) == "sigmoid") {
      const auto axis = op.get<std::int64_t>("axis", -1);
      origin = {id, kNone,
                std::max<std::int64_t>(
                    axis < 0 ? axis + std::ssize(program.type_of(op.results[0]).dims) : axis, 0)};
    } else if (stem_of(op) != "log" && stem_of(op) != "logit" &&
               std::ranges::all_of(sources, [&](ValueId value) { return origins.contains(value); })) {
      origin = origins[sources[0]];
      for (const ValueId source : sources)
        origin.obstacle = std::min(origin.obstacle, origins[source].obstacle);
      if (!keeps_probabilities(program, producers, op)) origin.obstacle = std::min(origin.obstacle, id);
      if (origin.class_axis) origin.class_axis = follow_axis(program, op, sources[0], *origin.class_axis);
    } else {
      continue;
    }
    for (const ValueId result : op.results) origins[result] = origin;
  }
  return origins[output];
}

}  // namespace graphopt::paddle
