#include <numeric>

#include "frameworks/aten/aten.hpp"
#include "frameworks/aten/tiling.hpp"

namespace graphopt::aten::tiling {
namespace {

using Role = TilingRule::Role;

/// An attribute that is one whole number or a list of them. The rule is void if it is computed.
Integers whole_numbers(Call call, TilingRule& rule, std::string_view name) {
  const Attribute* attribute = call.op.attribute(name);
  if (attribute == nullptr || std::holds_alternative<std::monostate>(attribute->value)) return {};
  if (const auto* one = call.op.find<std::int64_t>(name)) return {*one};
  rule.is_void |= call.op.find<Integers>(name) == nullptr;
  return call.op.get(name, Integers());
}

std::int64_t whole_number(Call call, TilingRule& rule, std::string_view name, std::int64_t fallback = 0) {
  const Integers numbers = whole_numbers(call, rule, name);
  rule.is_void |= numbers.size() > 1;
  return numbers.empty() ? fallback : numbers[0];
}

std::optional<double> real_number(Call call, std::string_view name) {
  const Attribute* attribute = call.op.attribute(name);
  return attribute == nullptr ? std::nullopt : attribute->value.real();
}

std::vector<TensorIndex> every_place(const TilingRule& rule) {
  std::vector<TensorIndex> places(rule.places());
  std::iota(places.begin(), places.end(), 0);
  return places;
}

std::vector<TensorIndex> every_operand(const TilingRule& rule) {
  std::vector<TensorIndex> places = every_place(rule);
  places.resize(rule.operands);
  return places;
}

/// The length that a value holds, if it is a product of tensors' sizes. Small graphs only are followed.
std::optional<Extent> length_in(Call call, ValueId value, int depth = 0) {
  const Op* op = call.producer(value);
  if (op == nullptr || op->operands.empty() || depth > 8) return std::nullopt;
  if (op->name == "aten.sym_size.int" && op->operands[0] != kNone) {
    const auto shape = shape_of(call.program.type_of(op->operands[0]));
    const auto axis = op->get<std::int64_t>("dim", -1);
    if (!shape || axis < 0 || axis >= std::ssize(*shape)) return std::nullopt;
    return (*shape)[static_cast<std::size_t>(axis)];
  }
  const AttributeList items = op->get("args", AttributeList());
  if (op->name != "sym.mul" || items.size() != 2) return std::nullopt;
  std::optional<Extent> product = length_in(call, op->operands[0], depth + 1);
  const auto* number = std::get_if<std::int64_t>(&items[1]);
  std::optional<Extent> other = number != nullptr ? std::optional(Extent{*number}) : std::nullopt;
  if (op->operands.size() == 2) other = length_in(call, op->operands[1], depth + 1);
  if (!product || !other || other->number <= 0 || other->number > kMostBytes / product->number)
    return std::nullopt;
  return *product * *other;
}

/// The attribute is the shape of result 0. Its computed items are the operands from `first` on.
void note_sizes(Call call, TilingRule& rule, const char* name, TensorIndex first) {
  const Attribute* attribute = call.op.attribute(name);
  const std::optional<Shape>& shape = rule.shapes[rule.result()];
  const AttributeList items = attribute == nullptr ? AttributeList() : attribute->value.items();
  rule.is_void |= attribute == nullptr || !shape || items.size() != shape->size();
  if (rule.is_void || !shape) return;
  TensorIndex next = first;
  for (std::size_t axis = 0; axis < items.size(); ++axis) {
    const Extent& extent = (*shape)[axis];
    const auto* number = std::get_if<std::int64_t>(&items[axis]);
    if (is_operand(items[axis]) && next < rule.operands) {
      rule.size_operands.push_back({next, extent, length_in(call, rule.values[next]) == extent});
      ++next;
    } else {
      rule.is_void |= number == nullptr || (*number != -1 && Extent{*number} != extent);
    }
  }
  rule.size_attributes.emplace_back(name);
  rule.resize = [name, first, whole = *shape, items](const Resizing& tile) {
    const Shape sizes = shape_of(tile.builder.program().type_of(tile.op.results[0])).value_or(whole);
    AttributeList resized = items;
    Slot slot = first;
    for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
      if (is_operand(items[axis])) {
        if (sizes[axis] != whole[axis]) tile.op.operands[slot] = tile.length(sizes[axis]);
        ++slot;
      } else if (sizes[axis].is_static()) {
        resized[axis] = sizes[axis].number;
      }
    }
    tile.op.set({name, AttributeValue::list(std::move(resized))});
  };
}

/// For a slice of `wide`, which is `narrow`. If its bounds are not plain numbers, its axis stays whole.
void note_window(Call call, TilingRule& rule, TensorIndex wide, TensorIndex narrow, Role role) {
  label_alike(rule, {wide, narrow});
  rule.linear = {{0}};
  const std::size_t axis = rule.axis_of(wide, whole_number(call, rule, "dim"));
  const std::optional<Shape>& wide_shape = rule.shapes[wide];
  const std::optional<Shape>& narrow_shape = rule.shapes[narrow];
  if (rule.is_void || !wide_shape || !narrow_shape) return;
  const auto is_computed = [&](const char* name) {
    return call.op.attribute(name) != nullptr && is_operand(call.op.attribute(name)->value);
  };
  const std::int64_t size = (*wide_shape)[axis].number;
  const auto bound = [&](const char* name, std::int64_t fallback) {
    const std::int64_t given = call.op.get(name, fallback);
    return std::clamp<std::int64_t>(given < 0 ? given + size : given, 0, size);
  };
  if (is_computed("start") || is_computed("end") || is_computed("step") || !(*wide_shape)[axis].is_static() ||
      call.op.get<std::int64_t>("step", 1) != 1)
    return rule.keep_whole(wide, static_cast<std::int64_t>(axis));
  rule.role = role;
  rule.axis = axis;
  rule.start = bound("start", 0);
  rule.is_void |= (*narrow_shape)[axis] != Extent{bound("end", size) - rule.start};
  rule.size_attributes.insert(rule.size_attributes.end(), {"start", "end"});
  rule.resize = [axis, role, sizes = rule.resize](const Resizing& tile) {
    if (sizes) sizes(tile);
    const ValueId part = role == Role::Slice ? tile.op.results[0] : tile.op.operands[0];
    tile.op.set({"start", tile.start});
    tile.op.set({"end", tile.start + tile.builder.program().type_of(part).dims[axis]});
  };
}

/// `place` is `whole` without the axis of the attribute `dim`.
void label_without_dim(Call call, TilingRule& rule, TensorIndex whole, TensorIndex place) {
  const std::int64_t axis = whole_number(call, rule, "dim");
  label_reduction(rule, whole, place, {axis});
  rule.keep_whole(whole, axis);
}

/// Keeps whole the axes of the attribute `normalized_shape`.
void keep_normalized_whole(Call call, TilingRule& rule) {
  const Attribute* shape = call.op.attribute("normalized_shape");
  rule.is_void |= shape == nullptr;
  for (std::int64_t axis = 1; shape != nullptr && axis <= std::ssize(shape->value.items()); ++axis)
    rule.keep_whole(0, -axis);
}

/// Only the batch can be cut.
void label_batch(TilingRule& rule, std::initializer_list<TensorIndex> places) {
  for (const TensorIndex place : places) {
    if (place < rule.places() && !rule.factors[place].empty()) rule.factors[place][0] = 'n';
  }
}

constexpr std::int64_t kNoReduction = 0;
constexpr std::int64_t kSumReduction = 2;

/// A mask broadcasts over the batch and the heads.
void label_attention_mask(TilingRule& rule, TensorIndex place) {
  if (place >= rule.operands || rule.factors[place].size() <= 2) return;
  rule.label(place, rule.factors[place].size() == 3 ? "h.." : "bh..");
  const std::optional<Shape>& shape = rule.shapes[place];
  for (std::size_t axis = 0; shape && axis < shape->size(); ++axis) {
    if ((*shape)[axis].is_one()) rule.factors[place][axis] = kWhole;
  }
}

}  // namespace

TilingRuleMaker spelt(const char* words, const Linear& linear) {
  return [=](Call /*call*/, TilingRule& rule) {
    rule.label(words);
    rule.linear = linear;
  };
}

TilingRuleMaker pointwise(const Linear& linear) {
  return [=](Call call, TilingRule& rule) {
    label_pointwise(rule);
    if (call.op.attribute("self") == nullptr) rule.linear = linear;  // or else the operands have moved up
  };
}

TilingRuleMaker along_dim(const Linear& linear) {
  return [=](Call call, TilingRule& rule) {
    label_alike(rule, every_place(rule));
    rule.keep_whole(0, whole_number(call, rule, "dim"));
    rule.linear = linear;
  };
}

TilingRuleMaker reduction(bool is_sum, const Linear& linear) {
  return [=](Call call, TilingRule& rule) {
    const Integers axes = whole_numbers(call, rule, "dim");
    std::vector<std::size_t> reduced;
    for (TensorIndex place = rule.result(); place < rule.places(); ++place)
      reduced = label_reduction(rule, 0, place, axes);
    const Element element = call.type(call.op.results[0]).element;
    for (const std::size_t axis : reduced) {
      if (!is_sum || element == Element::Bool) rule.keep_whole(0, static_cast<std::int64_t>(axis));
    }
    if (is_float(element)) rule.linear = linear;
  };
}

TilingRuleMaker reshape(const char* sizes) {
  return [=](Call call, TilingRule& rule) {
    rule.role = Role::Reshape;
    rule.linear = {{0}};
    const std::optional<Shape>& from = rule.shapes[0];
    const std::optional<Shape>& to = rule.shapes[rule.result()];
    rule.is_void |= !from || !to || extent_before(*from, from->size()) != extent_before(*to, to->size());
    if (sizes != nullptr) note_sizes(call, rule, sizes, 1);
    // A squeeze drops an axis or not by its length, which may be 1 in a tile alone.
    if (rule.is_void || !from || !to || !call.op.name.starts_with("aten.squeeze")) return;
    const Integers axes = whole_numbers(call, rule, "dim");
    rule.is_void |= axes.empty() || from->size() != to->size() + axes.size();
  };
}

TilingRuleMaker fill(double number) {
  return [=](Call call, TilingRule& rule) {
    rule.role = Role::Fill;
    rule.number = number;
    if (call.op.attribute("size") == nullptr) return;
    const Attribute* sizes = call.op.attribute("size");
    const auto computed = static_cast<TensorIndex>(std::ranges::count_if(
        sizes->value.items(), [](const AttributeValue& item) { return is_operand(item); }));
    note_sizes(call, rule, "size", rule.operands - std::min(computed, rule.operands));
  };
}

TilingRuleMaker fill(const char* attribute) {
  return [=](Call call, TilingRule& rule) {
    const std::optional<double> number = real_number(call, attribute);
    rule.is_void |= !number || !(std::abs(*number) < 0x1p53);
    fill(number.value_or(0))(call, rule);
  };
}

void subtraction(Call call, TilingRule& rule) {
  label_pointwise(rule);
  if (rule.operands == 2 && call.op.attribute("other") == nullptr) rule.linear = {{0, 1}};
}

void addition(Call call, TilingRule& rule) {
  subtraction(call, rule);
  if (rule.operands == 2 && call.op.attributes.empty()) rule.role = Role::Add;
}

void multiplication(Call call, TilingRule& rule) {
  label_pointwise(rule);
  rule.linear = {{0}, {1}};
  if (rule.operands == 2 && call.op.attributes.empty()) rule.role = Role::Multiply;
}

void conversion(Call call, TilingRule& rule) {
  label_pointwise(rule);
  if (is_float(call.type(call.op.results[0]).element)) rule.linear = {{0}};
  if (call.op.attribute("device") == nullptr) rule.role = Role::Convert;
}

void copy_into(Call call, TilingRule& rule) {
  conversion(call, rule);
  rule.idle = {0};
  rule.source = 1;
  for (std::vector<TensorIndex>& operands : rule.linear) operands = {1};
}

void masked_fill(Call call, TilingRule& rule) {
  label_pointwise(rule);
  if (real_number(call, "value") == 0.0) rule.linear = {{0}};
}

void expand(Call call, TilingRule& rule) {
  spelt("*", {{0}})(call, rule);
  rule.label(rule.result(), "*");
  note_sizes(call, rule, "size", 1);
}

void transposition(Call call, TilingRule& rule) {
  Integers order(rule.factors[0].size());
  std::iota(order.begin(), order.end(), 0);
  if (call.op.attribute("dims") != nullptr) {
    order = whole_numbers(call, rule, "dims");
  } else if (order.size() > 1) {
    const std::size_t first = rule.axis_of(0, whole_number(call, rule, "dim0", 0));
    std::swap(order[first], order[rule.axis_of(0, whole_number(call, rule, "dim1", 1))]);
  }
  label_permutation(rule, 0, rule.result(), order);
  rule.linear = {{0}};
}

void slice(Call call, TilingRule& rule) { note_window(call, rule, 0, rule.result(), Role::Slice); }

void slice_backward(Call call, TilingRule& rule) {
  note_sizes(call, rule, "input_sizes", 1);
  note_window(call, rule, rule.result(), 0, Role::Unslice);
}

void select(Call call, TilingRule& rule) {
  for (TensorIndex place = rule.result(); place < rule.places(); ++place)
    label_without_dim(call, rule, 0, place);
  rule.linear = {{0}};
}

void select_backward(Call call, TilingRule& rule) {
  label_without_dim(call, rule, rule.result(), 0);
  note_sizes(call, rule, "input_sizes", 1);
  rule.linear = {{0}};
}

void split(Call call, TilingRule& rule) { along_dim({{0}})(call, rule); }

void tensor_split(Call call, TilingRule& rule) {
  split(call, rule);
  rule.axis = rule.axis_of(0, whole_number(call, rule, "dim"));
  if (call.op.get<std::int64_t>("sections", 0) == std::ssize(call.op.results)) rule.role = Role::Split;
}

void cat(Call call, TilingRule& rule) {
  along_dim({every_operand(rule)})(call, rule);
  rule.axis = rule.axis_of(0, whole_number(call, rule, "dim"));
  rule.role = Role::Concatenate;
}

void stack(Call call, TilingRule& rule) {
  for (TensorIndex place = 0; place < rule.operands; ++place)
    label_without_dim(call, rule, rule.result(), place);
  rule.linear = {every_operand(rule)};
}

void pad(Call call, TilingRule& rule) {
  label_alike(rule, {0, rule.result()});
  const Integers amounts = whole_numbers(call, rule, "pad");
  for (std::size_t i = 0; i < amounts.size(); ++i) {
    if (amounts[i] != 0) rule.keep_whole(0, -1 - static_cast<std::int64_t>(i / 2));
  }
  if (call.op.attribute("value") == nullptr || real_number(call, "value") == 0.0) rule.linear = {{0}};
}

void gather(Call call, TilingRule& rule) {
  label_alike(rule, every_place(rule));
  const std::size_t axis = rule.axis_of(0, whole_number(call, rule, "dim"));
  if (!rule.is_void) rule.factors[0][axis] = kWhole;
  rule.linear = {{0}};
}

void scatter(Call call, TilingRule& rule) {
  const bool has_source = rule.operands == 3 && call.op.attribute("reduce") == nullptr;
  along_dim(has_source ? Linear{{0, 2}} : Linear{})(call, rule);
}

void index_select(Call call, TilingRule& rule) {
  label_alike(rule, {0, rule.result()});
  const std::size_t axis = rule.axis_of(0, whole_number(call, rule, "dim"));
  rule.label(1, "i");
  rule.is_void |= !rule.shapes[rule.result()];
  if (rule.is_void) return;
  rule.factors[0][axis] = kWhole;
  rule.factors[rule.result()][axis] = 'i';
  rule.linear = {{0}};
}

void embedding_backward(Call call, TilingRule& rule) {
  spelt("*d *", {{0}})(call, rule);
  rule.label(rule.result(), ".d");
  rule.is_void |= call.op.get("scale_grad_by_freq", true);
}

void nll_loss(Call call, TilingRule& rule) {
  const std::int64_t reduction = whole_number(call, rule, "reduction", 1);
  rule.label(reduction == kNoReduction ? "n. n - n" : "n. n");
  if (reduction == kNoReduction) rule.idle = {rule.result(1)};
  rule.is_void |= reduction != kNoReduction && reduction != kSumReduction;
}

void nll_loss_backward(Call call, TilingRule& rule) {
  const std::int64_t reduction = whole_number(call, rule, "reduction", 1);
  spelt(reduction == kNoReduction ? "n n. n - - n." : "- n. n - - n.", {{0}})(call, rule);
  rule.idle = {1};
  if (reduction == kNoReduction || reduction == kSumReduction) rule.idle.push_back(4);
}

// The inner axis stays whole, since each tile would add the bias.
void addmm(Call call, TilingRule& rule) {
  spelt(rule.factors[0].size() == 2 ? "mn m. .n mn" : "- m. .n mn", {{0, 1}, {0, 2}})(call, rule);
  if (rule.factors[0].size() == 1) rule.label(0, "n");
  const std::optional<Shape>& bias = rule.shapes[0];
  for (std::size_t axis = 0; bias && axis < bias->size(); ++axis) {
    if ((*bias)[axis].is_one()) rule.factors[0][axis] = kWhole;
  }
}

void layer_norm(Call call, TilingRule& rule) {
  std::vector<TensorIndex> alike{0};
  for (TensorIndex place = rule.result(); place < rule.places(); ++place) alike.push_back(place);
  label_alike(rule, alike);
  keep_normalized_whole(call, rule);
}

// The operands are the gradient, the input, one or two statistics, and then the parameters.
void layer_norm_backward(Call call, TilingRule& rule) {
  std::vector<TensorIndex> alike{0, 1, 2, rule.result()};
  if (call.op.results.size() == 3) alike.push_back(3);
  rule.dense = {2, 3};
  label_alike(rule, alike);
  keep_normalized_whole(call, rule);
  rule.linear = {{0}};
}

void convolution(Call /*call*/, TilingRule& rule) {
  rule.is_void |= rule.operands < 2 || rule.factors[0].size() != rule.factors[1].size();  // it has no batch
  label_batch(rule, {0, rule.result()});
}

void convolution_backward(Call /*call*/, TilingRule& rule) {
  rule.is_void |= rule.operands < 3 || rule.factors[1].size() != rule.factors[2].size();
  label_batch(rule, {0, 1, rule.result()});
  rule.linear = {{0}};
}

// Only the rows can be cut, as the weight is packed.
void packed_product(Call /*call*/, TilingRule& rule) {
  rule.label(0, "*.");
  rule.label(rule.result(), "*.");
}

void attention(Call call, TilingRule& rule) {
  rule.is_void |= real_number(call, "dropout_p").value_or(0) != 0;
  rule.label("bh.. bh.. bh..");
  label_attention_mask(rule, 3);
  rule.label(rule.result(), "bh..");
  rule.label(rule.result(1), "bh.");
  rule.grouped = 'h';
}

void attention_backward(Call call, TilingRule& rule) {
  rule.is_void |= real_number(call, "dropout_p").value_or(0) != 0;
  spelt("bh.. bh.. bh.. bh.. bh.. bh.", {{0}})(call, rule);
  label_attention_mask(rule, 6);
  for (TensorIndex place = rule.result(); place < rule.places(); ++place) rule.label(place, "bh..");
  rule.grouped = 'h';
}

// These kernels pass seeds and lengths from the forward op to the backward op. With no dropout, and sequences
// of one length, neither reads them.
// Only flash attention is known to take any stride between tokens, as a slice of the heads has.
void card_attention(Call call, TilingRule& rule) {
  const bool is_flash = call.op.name.find("flash") != std::string::npos;
  rule.is_void |= real_number(call, "dropout_p").value_or(0) != 0 || call.op.get("return_debug_mask", false);
  for (TensorIndex place = 0; place < rule.places(); ++place) {
    const std::optional<Shape>& shape = rule.shapes[place];
    const bool is_data = shape && shape->size() >= 3;
    const bool is_integer_vector =
        shape && shape->size() == 1 && call.type(rule.values[place]).element == Element::I32;
    rule.is_void |=
        is_integer_vector ||
        (shape && shape->size() == 2);  // the offsets of ragged sequences, or a mask with no batch
    if (!is_data && rule.values[place] != kNone) rule.idle.push_back(place);
    if (is_data && (place >= rule.operands || !(*shape)[0].is_one())) rule.factors[place][0] = 'n';
    if (!is_flash || !is_data) continue;
    rule.factors[place][1] = rule.grouped = 'h';
    if (shape->size() == 3 && place < rule.operands) rule.dense.push_back(place);  // the log-sum-exp
  }
}

void card_attention_backward(Call call, TilingRule& rule) {
  card_attention(call, rule);
  rule.linear = {{0}};
}

}  // namespace graphopt::aten::tiling
