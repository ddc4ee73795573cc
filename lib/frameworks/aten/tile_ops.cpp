// The ATen ops that make and join tiles, and the decompositions that let more ops be cut.

#include <span>

#include "frameworks/aten/aten.hpp"
#include "frameworks/aten/tiling.hpp"

namespace graphopt::aten::tiling {
namespace {

/// Appends `op` with one new result.
ValueId define(Builder& builder, Op op, const Type& type) {
  const ValueId result = builder.add_values({type})[0];
  op.results = {result};
  append(builder, std::move(op));
  return result;
}

Attribute dim(std::size_t axis) { return {"dim", static_cast<std::int64_t>(axis)}; }

Type with_element(Type type, Element element) {
  type.element = element;
  return type;
}

ValueId emit_slice(Builder& builder, ValueId value, std::size_t axis, std::int64_t start, const Type& type) {
  return define(
      builder,
      {"aten.slice.Tensor", {value}, {}, {dim(axis), {"start", start}, {"end", start + type.dims[axis]}}},
      type);
}

ValueId emit_cat(Builder& builder, const std::vector<ValueId>& parts, std::size_t axis, const Type& type) {
  const Attribute tensors{"tensors", AttributeList(parts.size(), AttributeDict())};
  return define(builder, {"aten.cat.default", parts, {}, {tensors, dim(axis)}}, type);
}

ValueId emit_reshape(Builder& builder, ValueId value, const Type& type, const LengthSource& length) {
  Op op{"aten.reshape.default", {value}};
  spell_shape(op, "shape", type, length);
  return define(builder, std::move(op), type);
}

ValueId emit_fill(Builder& builder, const Type& type, double number, const LengthSource& length) {
  Op op{"aten.full.default"};
  spell_shape(op, "size", type, length);
  op.attributes.push_back(
      {"fill_value", is_float(type.element) ? AttributeValue(number) : static_cast<std::int64_t>(number)});
  op.attributes.push_back(dtype(type.element));
  return define(builder, std::move(op), type);
}

ValueId emit_accumulate(Builder& builder, ValueId total, ValueId addend) {
  return define(builder, {"aten.add_.Tensor", {total, addend}}, builder.program().type_of(total));
}

ValueId emit_scale(Builder& builder, ValueId value, ValueId factor) {
  const Type& type = builder.program().type_of(value);
  factor = TensorBuilder(builder).reshape(factor, {});
  // A tensor with axes decides the result's type. Between two without, the wider one does.
  const Element other = builder.program().type_of(factor).element;
  if (!type.dims.empty() || other == type.element)
    return define(builder, {"aten.mul.Tensor", {value, factor}}, type);
  const Element wider = type.element == Element::F64 || other == Element::F64 ? Element::F64 : Element::F32;
  const ValueId product = define(builder, {"aten.mul.Tensor", {value, factor}}, with_element(type, wider));
  return TensorBuilder(builder).cast(product, type.element);
}

ValueId emit_layout(Builder& builder, ValueId value, const Integers& order, const LengthSource& length) {
  const Type& type = builder.program().type_of(value);
  if (order.empty()) {
    const Attribute format{"memory_format", AttributeDict{{"memory_format", "contiguous_format"}}};
    return define(builder, {"aten.clone.default", {value}, {}, {format}}, type);
  }
  Op empty{.name = "aten.empty_permuted.default", .facts = {.dim_orders = {order}, .bytes = 0}};
  spell_shape(empty, "size", type, length);
  empty.attributes.insert(empty.attributes.end(), {{"physical_layout", order}, dtype(type.element)});
  const ValueId like = define(builder, std::move(empty), type);
  return define(builder,
                {.name = "aten.copy.default", .operands = {like, value}, .facts = {.dim_orders = {order}}},
                type);
}

std::vector<ValueId> emit_split(Builder& builder, ValueId value, std::size_t axis,
                                const std::vector<Type>& types, const LengthSource& /*length*/) {
  std::vector<ValueId> parts = builder.add_values(types);
  append(builder,
         {"aten.tensor_split.sections", {value}, parts, {{"sections", std::ssize(types)}, dim(axis)}});
  return parts;
}

ValueId emit_length(Builder& builder, ValueId tensor, std::size_t axis) {
  return define(
      builder,
      {.name = "aten.sym_size.int", .operands = {tensor}, .attributes = {dim(axis)}, .facts = {.bytes = 0}},
      parse_type("opaque"));
}

ValueId emit_product(Builder& builder, const std::vector<ValueId>& lengths, std::int64_t number) {
  const auto times = [&](std::vector<ValueId> operands, const AttributeValue& second) {
    return define(builder,
                  {"sym.mul", std::move(operands), {}, {{"args", AttributeList{AttributeDict(), second}}}},
                  parse_type("opaque"));
  };
  ValueId product = lengths[0];
  for (std::size_t i = 1; i < lengths.size(); ++i) product = times({product, lengths[i]}, AttributeDict());
  return number == 1 ? product : times({product}, number);
}

/// The value that a storage was allocated for, or kNone if that is too far back.
ValueId owner_of(const Program& program, const std::vector<OpId>& producers, ValueId value) {
  for (int hops = 0; hops < 1024; ++hops) {
    if (producers[value] == kNone) return value;
    const Op& op = program.ops[producers[value]];
    const Slot viewed =
        op.facts.viewed_by(static_cast<Slot>(std::ranges::find(op.results, value) - op.results.begin()));
    if (viewed == kNone) return value;
    value = op.operands[viewed];
  }
  return kNone;
}

/// Whether a product of `factors` can be added to `total` while they are being read.
bool can_add_in_place(const Program& program, const std::vector<OpId>& producers, ValueId total,
                      std::span<const ValueId> factors) {
  const ValueId owner = owner_of(program, producers, total);
  return owner != kNone && std::ranges::all_of(factors, [&](ValueId factor) {
           const ValueId other = factor == kNone ? kNone : owner_of(program, producers, factor);
           return other != kNone && other != owner &&
                  program.type_of(factor).element == program.type_of(total).element;
         });
}

void fuse_product(const Program& program, const std::vector<OpId>& producers, const Op& product, Op& sum) {
  if (product.name != "aten.mm.default" || sum.name != "aten.add_.Tensor" || sum.operands.size() != 2 ||
      !sum.attributes.empty() || sum.operands[1] != product.results[0] || product.operands.size() != 2 ||
      sum.results.size() != 1)
    return;
  const ValueId total = sum.operands[0];
  if (to_string(program.type_of(total)) != to_string(program.type_of(product.results[0])) ||
      !can_add_in_place(program, producers, total, product.operands))
    return;
  sum = {"aten.addmm.out", {total, product.operands[0], product.operands[1], total},
         sum.results,      {},
         product.metadata, product.facts};
  sum.facts.writes = {3};
  sum.facts.views = {{0, 3}};
}

/// A sum in this format can overflow where a mean does not.
bool has_narrow_range(const Type& type) { return type.element == Element::F16 || !is_float(type.element); }

}  // namespace

void spell_shape(Op& op, const char* attribute, const Type& type, const LengthSource& length) {
  AttributeList items;
  for (const Extent& extent : shape_of(type).value_or(Shape())) {
    items.push_back(extent.is_static() ? AttributeValue(extent.number) : AttributeDict());
    if (!extent.is_static()) op.operands.push_back(length(extent));
  }
  op.set({attribute, AttributeValue::list(std::move(items))});
}

TileOps tile_ops() {
  return {emit_slice,  emit_cat,     emit_reshape, emit_fill,   emit_accumulate, emit_scale,
          emit_layout, fuse_product, emit_split,   emit_length, emit_product};
}

// Only a mean of everything, such as a loss. Another is seldom along the axis that is cut. The axes decide,
// and not the result's size, so that a mean and its smallest tiles are decomposed alike.
bool mean_as_sum(Builder& builder, Call call) {
  const Op& op = call.op;
  if (op.operands.size() != 1 || op.operands[0] == kNone || op.results.size() != 1) return false;
  const Type& type = call.program.type_of(op.results[0]);
  const Type& operand = call.program.type_of(op.operands[0]);
  const std::size_t axes = op.get("dim", Integers()).size();
  if (operand.is_dynamic() || operand.elements() < 2 || type.elements() != 1 || has_narrow_range(type) ||
      (axes != 0 && axes != operand.dims.size()))
    return false;
  const char* name = op.attribute("dim") == nullptr ? "aten.sum.default" : "aten.sum.dim_IntList";
  const ValueId sum = define(builder, {name, op.operands, {}, op.attributes}, type);
  append(builder, {"aten.div.Scalar", {sum}, op.results, {{"other", operand.elements()}}});
  return true;
}

// The divisor is the weight of the labels that count. It needs no score, so it is known before the first
// tile.
bool mean_loss_as_sum(Builder& builder, Call call) {
  const Op& op = call.op;
  if (op.operands.size() != 3 || op.results.size() != 2 || op.get<std::int64_t>("reduction", 0) != 1 ||
      op.find<std::int64_t>("ignore_index") == nullptr || call.type(op.operands[0]).dims.size() < 2 ||
      call.type(op.operands[1]).dims.size() + 1 != call.type(op.operands[0]).dims.size() ||
      has_narrow_range(call.type(op.results[0])))
    return false;
  const ValueId labels = op.operands[1];
  const Type& scalar = call.program.type_of(op.results[0]);
  const Type& vector = call.program.type_of(labels);
  ValueId weights =
      define(builder, {"aten.ne.Scalar", {labels}, {}, {{"other", op.get<std::int64_t>("ignore_index", 0)}}},
             with_element(vector, Element::Bool));
  if (op.operands[2] != kNone) {
    const Type floats = with_element(vector, scalar.element);
    const ValueId classes = define(builder, {"aten.mul.Tensor", {labels, weights}}, vector);
    const Op lookup = vector.dims.size() == 1
                          ? Op{"aten.index_select.default", {op.operands[2], classes}, {}, {dim(0)}}
                          : Op{"aten.index.Tensor",
                               {op.operands[2], classes},
                               {},
                               {{"indices", AttributeList(1, AttributeDict())}}};
    const ValueId all = define(builder, lookup, floats);
    weights = define(builder, {"aten.mul.Tensor", {all, weights}}, floats);
  }
  append(builder, {"aten.sum.default", {weights}, {op.results[1]}, {dtype(scalar.element)}});
  Op sum{op.name, op.operands, builder.add_values({scalar, scalar}), op.attributes};
  sum.set({"reduction", 2});
  const ValueId total = sum.results[0];
  append(builder, std::move(sum));
  append(builder, {"aten.div.Tensor", {total, op.results[1]}, {op.results[0]}});
  return true;
}

// The gradient of a loss, which need not wait for the loss.
bool scalar_ones_as_constant(Builder& builder, Call call) {
  const Op& op = call.op;
  if (op.results.size() != 1 || !call.program.is_on_device(op.results[0])) return false;
  const Type& type = call.program.type_of(op.results[0]);
  if (type.is_dynamic() || type.elements() != 1 || !is_float(type.element)) return false;
  append(
      builder,
      {"aten.full.default", {}, op.results, {{"size", type.dims}, {"fill_value", 1.0}, dtype(type.element)}});
  return true;
}

// So that no tensor has to exist whole only to be measured.
bool size_from_input(Builder& builder, Call call) {
  const Program& program = call.program;
  const Op& op = call.op;
  if (op.operands.size() != 1 || op.results.size() != 1 || call.producer(op.operands[0]) == nullptr)
    return false;
  const Shape shape = shape_of(program.type_of(op.operands[0])).value_or(Shape());
  const auto axis = static_cast<std::size_t>(op.get<std::int64_t>("dim", -1));
  if (axis >= shape.size() || shape[axis].is_static()) return false;
  std::vector<std::pair<ValueId, std::size_t>> holders;
  for (const std::string& symbol : shape[axis].symbols) {
    const auto has_it = [&](ValueId input) {
      return std::ranges::count(program.type_of(input).symbols, symbol) > 0;
    };
    const auto input = std::ranges::find_if(program.inputs, has_it);
    if (input == program.inputs.end()) return false;
    const std::vector<std::string>& symbols = program.type_of(*input).symbols;
    holders.emplace_back(*input, std::ranges::find(symbols, symbol) - symbols.begin());
  }
  std::vector<ValueId> lengths;
  for (const auto& [input, at] : holders) lengths.push_back(emit_length(builder, input, at));
  emit_product(builder, lengths, shape[axis].number);
  builder.op(builder.program().op_count() - 1).results = op.results;
  return true;
}

// What `fuse_product` has fused.
bool fused_sum_as_product(Builder& builder, Call call) {
  const Op& op = call.op;
  if (op.operands.size() != 4 || op.results.size() != 1 || op.operands[0] == kNone ||
      op.operands[0] != op.operands[3] || !op.attributes.empty() ||
      !can_add_in_place(call.program, call.producers, op.operands[0], std::span(op.operands).subspan(1, 2)))
    return false;
  Op product{.name = "aten.mm.default", .operands = {op.operands[1], op.operands[2]}, .facts = op.facts};
  product.facts.writes.clear();
  product.facts.views.clear();
  const ValueId addend = define(builder, std::move(product), call.program.type_of(op.results[0]));
  append(builder, {"aten.add_.Tensor", {op.operands[0], addend}, op.results});
  return true;
}

// The mask depends on the operand's type and layout, and not on its contents. Dropout's gradient op scales
// the kept elements just as dropout does.
bool dropout_as_mask(Builder& builder, Call call) {
  const Op& op = call.op;
  const double rate = op.get("p", 0.0);
  if (op.operands.size() != (op.facts.generator == kNone ? 1 : 2) || op.results.size() != 2 ||
      !op.get("train", true) || !(rate > 0 && rate < 1))
    return false;
  const Type& type = call.program.type_of(op.results[0]);
  const Op* producer = call.producer(op.operands[0]);
  const bool is_apart = producer != nullptr && producer->name == "aten.empty.memory_format";
  if (is_apart || type.is_dynamic() || !op.facts.dim_orders.empty() ||
      !call.program.is_on_device(op.results[0]))
    return false;
  Op draw = op;
  draw.operands[0] = define(builder,
                            {.name = "aten.empty.memory_format",
                             .attributes = {{"size", type.dims}, dtype(type.element)},
                             .facts = {.bytes = 0}},
                            type);
  draw.results[0] = builder.add_value_like(op.results[0], "unused");
  builder.append(std::move(draw));
  append(builder, {.name = "aten.native_dropout_backward.default",
                   .operands = {op.operands[0], op.results[1]},
                   .results = {op.results[0]},
                   .attributes = {{"scale", 1 / (1 - rate)}},
                   .facts = {.fusion = Fusion::Fusible}});
  return true;
}

}  // namespace graphopt::aten::tiling
