// `take_gradients_early` of region.hpp.

#include <set>

#include "frameworks/framework.hpp"
#include "frameworks/prepare.hpp"
#include "rewrite/simplify.hpp"
#include "tiling/region.hpp"

namespace graphopt::tiling {
namespace {

bool is_float_scalar(const Type& type) {
  return type.is_tensor() && is_float(type.element) && !type.is_dynamic() && type.elements() == 1;
}

/// The values whose contents an op reads.
std::vector<ValueId> contents_read_by(const Dataflow& flow, OpId id) {
  std::vector<ValueId> values;
  if (const TilingRule* rule = flow.rule(id)) {
    for (TensorIndex place = 0; place < rule->operands; ++place) {
      if (rule->shapes[place] && !rule->is_idle(place)) values.push_back(rule->values[place]);
    }
  } else {
    flow.program.ops[id].for_each_use([&](Slot /*slot*/, ValueId value) { values.push_back(value); });
  }
  return values;
}

/// By value: whether it is known only when the forward pass has ended, since it needs the caller, or a scalar
/// that all of the core's tiles contribute to.
std::vector<bool> find_late_values(const Dataflow& flow, const Region& region) {
  const Program& program = flow.program;
  std::vector<bool> is_late(program.values.size());
  std::vector<bool> follows_core(is_late);
  for (OpId id = 0; id < program.op_count(); ++id) {
    bool late = program.ops[id].facts.kind == OpKind::Boundary;
    bool follows = region.is_core[id];
    for (const ValueId value : contents_read_by(flow, id)) {
      late |= is_late[value] || (follows_core[value] && is_float_scalar(program.type_of(value)));
      follows |= follows_core[value];
    }
    for (const ValueId result : program.ops[id].results) {
      is_late[result] = late;
      follows_core[result] = follows;
    }
  }
  return is_late;
}

/// Whether scaling the op's late operands scales its results. Float16 is left out, as its gradients are
/// scaled for the very reason that they would underflow.
bool is_linear_in(const Dataflow& flow, OpId id, const std::vector<bool>& is_late) {
  const TilingRule* rule = flow.rule(id);
  if (rule == nullptr || flow.program.ops[id].operands.size() != rule->operands) return false;
  std::vector<TensorIndex> late;
  std::vector<TensorIndex> zeros;
  for (TensorIndex place = 0; place < rule->places(); ++place) {
    const ValueId value = rule->values[place];
    if (value == kNone) zeros.push_back(place);
    if (!rule->shapes[place] || rule->is_idle(place)) continue;
    const Element element = flow.program.type_of(value).element;
    if (is_late[value] && (!is_float(element) || element == Element::F16)) return false;
    if (place >= rule->operands) continue;
    if (is_late[value]) late.push_back(place);
    if (flow.is_fill(flow.producers[value]) && flow.rule(flow.producers[value])->number == 0)
      zeros.push_back(place);
  }
  return std::ranges::any_of(rule->linear, [&](std::vector<TensorIndex> places) {
    std::erase_if(places, [&](TensorIndex place) { return std::ranges::count(zeros, place) > 0; });
    return places == late;
  });
}

/// The ops from a scalar, the pivot, to the late ops of the core, which are all linear in it.
struct Chain {
  ValueId pivot = kNone;
  std::set<OpId> ops;
};

// It takes the earliest pivot, so that a division by a count of 0 stays in front of the mask that hides it.
Chain find_chain(const Dataflow& flow, const Region& region, const std::vector<bool>& is_late) {
  const Program& program = flow.program;
  const auto is_late_op = [&](OpId id) {
    return std::ranges::any_of(program.ops[id].results, [&](ValueId result) { return is_late[result]; });
  };
  OpId first = 0;
  while (first < program.op_count() && !(region.is_core[first] && is_late_op(first))) ++first;

  Chain best;
  std::set<OpId> ops;
  std::set<ValueId> needed;
  for (OpId id = program.op_count(); id-- > 0;) {
    std::size_t supplied = 0;
    for (const ValueId result : program.ops[id].results) supplied += needed.erase(result);
    if (supplied == 0 && !(region.is_core[id] && is_late_op(id))) continue;
    if (!is_linear_in(flow, id, is_late)) break;
    ops.insert(id);
    std::ranges::copy_if(contents_read_by(flow, id), std::inserter(needed, needed.end()),
                         [&](ValueId value) { return is_late[value]; });
    if (id <= first && needed.size() == 1 && is_float_scalar(program.type_of(*needed.begin())))
      best = {*needed.begin(), ops};
  }
  return best;
}

}  // namespace

std::optional<std::pair<Program, Seed>> take_gradients_early(const Dataflow& flow, const Region& region) {
  const Program& program = flow.program;
  const Chain chain = find_chain(flow, region, find_late_values(flow, region));
  if (chain.pivot == kNone) return std::nullopt;

  const TileOps& tiles = framework_of(program).tiles;
  Builder builder(program);
  std::map<ValueId, ValueId> for_unit;
  for (OpId id = 0; id < program.op_count(); ++id) {
    const Op& op = program.ops[id];
    builder.set_metadata(op.metadata);
    if (chain.ops.contains(id)) {
      if (for_unit.empty()) for_unit[chain.pivot] = tiles.fill(builder, program.type_of(chain.pivot), 1, {});
      Op unit = op;
      for (ValueId& operand : unit.operands)
        operand = for_unit.contains(operand) ? for_unit.at(operand) : operand;
      for (ValueId& result : unit.results) result = for_unit[result] = builder.add_value_like(result, "unit");
      builder.append(std::move(unit));
    }
    if (!chain.ops.contains(id) || !region.is_core[id]) {
      builder.append(op);
      continue;
    }
    for (const ValueId result : op.results) {
      if (!program.type_of(result).is_tensor() || !program.is_on_device(result)) continue;
      builder.rename_last(tiles.scale(builder, for_unit.at(result), chain.pivot), result);
    }
  }
  Seed seed = region.seed;
  for (ValueId& value : seed.values) value = for_unit.contains(value) ? for_unit.at(value) : value;
  return std::pair(simplify(finish_rewrite(std::move(builder)), {.drops_unused = true}).program,
                   std::move(seed));
}

}  // namespace graphopt::tiling
