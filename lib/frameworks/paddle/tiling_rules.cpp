#include <numeric>

#include "frameworks/paddle/paddle.hpp"
#include "frameworks/paddle/tiling.hpp"
#include "support/text.hpp"

namespace graphopt::paddle::tiling {
namespace {

using Role = TilingRule::Role;

bool is_gradient(Call call) { return call.op.facts.kind == OpKind::Gradient; }

/// The places of a tensor and of its gradient. The rule is void if a pack has moved them.
std::vector<TensorIndex> places_of(Call call, TilingRule& rule, std::string_view name) {
  std::vector<TensorIndex> places;
  rule.is_void |= !call.record.signature || rule.operands != call.op.operands.size();
  if (rule.is_void || !call.record.signature) return places;
  for (const std::string& each : {std::string(name), std::string(name) + "_grad"}) {
    if (const Slot slot = call.record.signature->operand(each); slot != kNone) places.push_back(slot);
    if (const Slot slot = call.record.signature->result(each); slot != kNone)
      places.push_back(rule.result(slot));
  }
  std::erase_if(places, [&](TensorIndex place) { return !rule.shapes[place]; });
  return places;
}

/// The first of them.
TensorIndex place_of(Call call, TilingRule& rule, std::string_view name) {
  const std::vector<TensorIndex> places = places_of(call, rule, name);
  rule.is_void |= places.empty();
  return places.empty() ? 0 : places[0];
}

/// Gives all places of a name the factors of its first.
void spread(Call call, TilingRule& rule, std::string_view name) {
  const std::vector<TensorIndex> places = places_of(call, rule, name);
  for (const TensorIndex place : places) {
    rule.is_void |= rule.shapes[place] != rule.shapes[places[0]];
    rule.factors[place] = rule.factors[places[0]];
  }
}

/// Ends a rule. A gradient op is linear in the gradients that it is given, and sums over the axes along which
/// an operand was broadcast.
void finish(Call call, TilingRule& rule, const std::vector<std::vector<TensorIndex>>& linear = {}) {
  rule.linear = linear;
  rule.is_void |= is_gradient(call) && rule.operands != call.op.operands.size();
  if (!is_gradient(call) || !call.record.signature || rule.is_void) return;
  rule.linear = {{}};
  for (TensorIndex place = 0; place < rule.operands; ++place) {
    if (call.record.signature->operands[place].ends_with("_grad")) rule.linear[0].push_back(place);
  }
  for (TensorIndex place = rule.result(); place < rule.places(); ++place) {
    const std::optional<Shape>& shape = rule.shapes[place];
    for (std::size_t axis = 0; shape && axis < shape->size(); ++axis) {
      if ((*shape)[axis].is_one()) rule.factors[place][axis] = kWhole;
    }
  }
}

void label(Call call, TilingRule& rule, std::string_view name, std::string_view letters) {
  for (const TensorIndex place : places_of(call, rule, name)) rule.label(place, letters);
}

/// The contents of a constant operand. The rule is void if it is computed.
Integers constant(Call call, TilingRule& rule, Slot slot) {
  const Op* producer = slot < call.op.operands.size() ? call.producer(call.op.operands[slot]) : nullptr;
  const bool is_list = producer != nullptr && producer->name == "pd_op.full_int_array";
  Integers numbers = producer == nullptr ? Integers() : constant_integers(call, slot);
  rule.is_void |= !is_list && (producer == nullptr || !constant_number(call, call.op.operands[slot]) ||
                               numbers.size() != 1);
  return numbers;
}

Slot slot_of(Call call, std::string_view name) {
  return call.record.signature ? call.record.signature->operand(name) : kNone;
}

void reduce(Call call, TilingRule& rule, bool is_sum) {
  const Slot slot = slot_of(call, "axis");
  Integers axes = slot == kNone ? call.op.get("axis", Integers()) : constant(call, rule, slot);
  if (call.op.get("reduce_all", false)) axes.clear();
  const TensorIndex whole = place_of(call, rule, "x");
  const TensorIndex reduced = place_of(call, rule, "out");
  if (rule.is_void) return;
  const std::vector<std::size_t> dropped = label_reduction(rule, whole, reduced, axes);
  spread(call, rule, "x");
  spread(call, rule, "out");
  const Element element = call.type(rule.values[reduced]).element;
  for (const std::size_t axis : dropped) {
    if (!is_sum || element == Element::Bool) rule.keep_whole(whole, static_cast<std::int64_t>(axis));
  }
  finish(call, rule);
  if (is_sum && !is_gradient(call) && is_float(element)) rule.linear = {{0}};
}

}  // namespace

TilingRuleMaker spelt(const char* words) {
  return [=](Call call, TilingRule& rule) {
    for (const std::string_view word : split(words, ' '))
      label(call, rule, word.substr(0, word.find('=')), word.substr(word.find('=') + 1));
    finish(call, rule);
  };
}

void pointwise(Call call, TilingRule& rule) {
  rule.is_void |= call.op.get<std::int64_t>("axis", -1) != -1;  // an old way of broadcasting
  label_pointwise(rule);
  finish(call, rule);
}

void addition(Call call, TilingRule& rule) {
  pointwise(call, rule);
  if (is_gradient(call)) return;
  rule.linear = {std::vector<TensorIndex>(rule.operands)};
  std::iota(rule.linear[0].begin(), rule.linear[0].end(), 0);
  if (call.op.name == "pd_op.add" || call.op.name == "pd_op.add_") rule.role = Role::Add;
}

void multiplication(Call call, TilingRule& rule) {
  pointwise(call, rule);
  if (is_gradient(call)) return;
  rule.linear = {{0}, {1}};
  rule.role = Role::Multiply;
}

void conversion(Call call, TilingRule& rule) {
  pointwise(call, rule);
  if (is_gradient(call)) return;
  if (is_float(call.type(call.op.results[0]).element)) rule.linear = {{0}};
  rule.role = Role::Convert;
}

void scaling(Call call, TilingRule& rule) {
  pointwise(call, rule);
  if (!is_gradient(call) && call.op.get("bias", 0.0) == 0) rule.linear = {{0}};
}

void fill(Call call, TilingRule& rule) {
  const Slot value = slot_of(call, "value");
  const std::optional<double> number =
      value != kNone ? constant_number(call, call.op.operands[value]) : call.op.get<double>("value", NAN);
  rule.is_void |= !number || !(std::abs(*number) < 0x1p53);
  rule.role = Role::Fill;
  rule.number = number.value_or(0);
  const Type& type = call.program.type_of(call.op.results[0]);
  if (value == kNone) rule.is_void |= call.op.get("shape", Integers()) != type.dims;
  if (value != kNone) rule.idle = {1 - value};
  // A dynamic type has been inferred from the operand with the shape, and so agrees with it.
  if (value == 0) rule.is_void |= !type.is_dynamic();
}

void reshape(Call call, TilingRule& rule) {
  rule.role = Role::Reshape;
  rule.source = is_gradient(call) ? place_of(call, rule, "out") : place_of(call, rule, "x");
  const std::optional<Shape>& from = rule.shapes[rule.source];
  const std::optional<Shape>& to = rule.shapes[rule.result()];
  if (from && to && extent_before(*from, from->size()) != extent_before(*to, to->size()))
    rule.unequal.emplace_back(extent_before(*from, from->size()), extent_before(*to, to->size()));
  rule.is_void |= !from || !to || !rule.unequal.empty();
  finish(call, rule, {{0}});
  if (rule.is_void || !from || !to) return;
  // A squeeze drops an axis or not by its length, which may be 1 in a tile alone.
  if (const Slot axes = slot_of(call, "axis"); axes != kNone) {
    const std::size_t count = constant(call, rule, axes).size();
    rule.is_void |=
        count == 0 || std::max(from->size(), to->size()) != std::min(from->size(), to->size()) + count;
  }
  const Slot slot = slot_of(call, "shape");
  if (slot == kNone) return;
  // A dynamic type has been inferred from the operand with the shape, and so agrees with it.
  const bool is_inferred = call.program.type_of(call.op.results[0]).is_dynamic();
  const Integers given = is_inferred ? Integers() : constant(call, rule, slot);
  rule.is_void |= !is_inferred && given.size() != to->size();
  for (std::size_t axis = 0; !rule.is_void && axis < given.size(); ++axis) {
    const bool is_copied = given[axis] == 0 && axis < from->size() && (*from)[axis] == (*to)[axis];
    rule.is_void |= given[axis] != -1 && !is_copied && given[axis] != (*to)[axis].number;
  }
  rule.size_operands = {{slot, {}, true}};
  rule.resize = [slot](const Resizing& tile) {
    tile.op.operands[slot] =
        emit_shape(tile.builder, tile.builder.program().type_of(tile.op.results[0]), tile.length);
  };
}

void transpose(Call call, TilingRule& rule) {
  const TensorIndex original = place_of(call, rule, "x");
  label_permutation(rule, original, place_of(call, rule, "out"), call.op.get("perm", Integers()));
  finish(call, rule, {{0}});
}

void slice(Call call, TilingRule& rule) {
  const TensorIndex wide = place_of(call, rule, "input");
  const TensorIndex narrow = place_of(call, rule, "out");
  const Integers axes = call.op.get("axes", Integers());
  const Integers dropped = call.op.get("decrease_axis", Integers());
  const Slot first = slot_of(call, "starts");
  const Integers starts = constant(call, rule, first);
  const Integers ends = constant(call, rule, first + 1);
  if (rule.is_void) return;
  dropped.empty() ? label_alike(rule, {wide, narrow}) : void(label_reduction(rule, wide, narrow, dropped));
  spread(call, rule, "input");
  finish(call, rule, {{0}});
  const auto length = [&](TensorIndex place, std::int64_t axis) {
    const std::size_t at = rule.axis_of(place, axis);
    return rule.is_void ? Extent() : rule.shapes[place].value_or(Shape()).at(at);
  };
  if (axes.size() != 1 || starts.size() != 1 || ends.size() != 1 || !dropped.empty() ||
      !length(wide, axes[0]).is_static()) {
    for (const std::int64_t axis : axes) rule.keep_whole(wide, axis);
    return;
  }
  rule.axis = rule.axis_of(wide, axes[0]);
  if (rule.is_void) return;
  const std::int64_t size = length(wide, axes[0]).number;
  const auto bound = [&](std::int64_t given) {
    return std::clamp<std::int64_t>(given < 0 ? given + size : given, 0, size);
  };
  rule.role = is_gradient(call) ? Role::Unslice : Role::Slice;
  rule.source = is_gradient(call) ? narrow : wide;
  rule.start = bound(starts[0]);
  rule.is_void |= length(narrow, axes[0]) != Extent{bound(ends[0]) - rule.start};
  rule.size_operands = {{first, {}, true}, {first + 1, {}, true}};
  rule.resize = [first, narrow, axis = rule.axis, operands = rule.operands](const Resizing& tile) {
    const ValueId part = narrow < operands ? tile.op.operands[narrow] : tile.op.results[0];
    tile.op.operands[first] = emit_int_array(tile.builder, {tile.start});
    tile.op.operands[first + 1] =
        emit_int_array(tile.builder, {tile.start + tile.builder.program().type_of(part).dims[axis]});
  };
}

void unpack(Call call, TilingRule& rule) {
  const std::optional<std::size_t> axis = tiled_axis(call.program, call.producers, call.op);
  rule.is_void |= !axis;
  rule.role = Role::Split;
  rule.axis = axis.value_or(0);
}

// Its gradient op returns a tuple, and so has no rule.
void concat(Call call, TilingRule& rule) {
  const Integers axis = constant(call, rule, 1);
  rule.is_void |= is_gradient(call) || axis.size() != 1 || rule.operands < 2;
  if (rule.is_void) return;
  std::vector<TensorIndex> places(rule.operands - 1);
  std::iota(places.begin(), places.end(), 0);
  rule.linear = {places};
  places.push_back(rule.result());
  label_alike(rule, places);
  rule.keep_whole(0, axis[0]);
  rule.axis = rule.axis_of(0, axis[0]);
  rule.role = Role::Concatenate;
}

void sum(Call call, TilingRule& rule) { reduce(call, rule, true); }
void reduction(Call call, TilingRule& rule) { reduce(call, rule, false); }

void along_axis(Call call, TilingRule& rule) {
  std::vector<TensorIndex> places(rule.places());
  std::iota(places.begin(), places.end(), 0);
  label_alike(rule, places);
  rule.keep_whole(0, call.op.get<std::int64_t>("axis", -1));
  finish(call, rule);
}

void matmul(Call call, TilingRule& rule) {
  label(call, rule, "x", call.op.get("transpose_x", false) ? "*km" : "*mk");
  label(call, rule, "y", call.op.get("transpose_y", false) ? "*nk" : "*kn");
  label(call, rule, "out", "*mn");
  finish(call, rule, {{0}, {1}});
}

// The inner axis stays whole, since each tile would add the bias.
void linear(Call call, TilingRule& rule) {
  spelt(call.op.get("transpose_weight", false) ? "input=*. weight=n. bias=n out=*n"
                                               : "input=*. weight=.n bias=n out=*n")(call, rule);
  if (is_gradient(call)) return;
  rule.linear = {{0, 2}, {1, 2}};
}

void layer_norm(Call call, TilingRule& rule) {
  const auto first = call.op.get<std::int64_t>("begin_norm_axis", 1);
  const TensorIndex x = place_of(call, rule, "x");
  const std::size_t rows = rule.axis_of(x, first);
  if (rule.is_void) return;
  const std::string letters = "*" + std::string(rule.factors[x].size() - rows, '.');
  label(call, rule, "x", letters);
  label(call, rule, "out", letters);
  for (const char* name : {"mean", "variance"}) {
    label(call, rule, name, "*");
    for (const TensorIndex place : places_of(call, rule, name))
      rule.is_void |= rule.factors[place].size() != rows;
  }
  finish(call, rule);
}

// The gradient of a loss, which need not wait for the loss.
bool scalar_fill_as_constant(Builder& builder, Call call) {
  const Type& type = call.program.type_of(call.op.results[0]);
  const std::optional<double> number = constant_number(call, call.op.operands[1]);
  if (!number || !type.is_tensor() || type.is_dynamic() || type.elements() != 1) return false;
  builder.rename_last(TensorBuilder(builder).full(type, *number), call.op.results[0]);
  return true;
}

}  // namespace graphopt::paddle::tiling
