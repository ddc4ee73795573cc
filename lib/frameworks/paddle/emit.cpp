// Appending Paddle ops, with TensorBuilder's primitives among them.

#include "frameworks/paddle/paddle.hpp"
#include "support/assert.hpp"
#include "support/text.hpp"

namespace graphopt::paddle {
namespace {

// Only all_gather has `nranks` by its definition. On all_reduce, Paddle ignores it and graphopt checks it.
std::vector<Attribute> group_attributes(const Primitive& primitive) {
  std::vector attributes{pir::int32("ring_id", parse_integer(primitive.group.name).value_or(0)),
                         pir::int32("nranks", primitive.group.ranks)};
  if (primitive.kind == Primitive::Kind::AllReduce)
    attributes.push_back(pir::int32("reduce_type", kReduceBySum));
  return attributes;
}

std::vector<Attribute> no_bias() { return {pir::float32("bias", 0), pir::boolean("bias_after_scale", true)}; }

std::vector<ValueId> equal_parts(Builder& builder, ValueId vector, std::int64_t count) {
  const Type& whole = builder.program().type_of(vector);
  const Type part = Type::tensor(whole.element, {whole.is_dynamic() ? kDynamic : whole.dims[0] / count});
  return emit_members(builder,
                      emit(builder, "split_with_num", {vector, emit_scalar(builder, 0, Element::I32)},
                           {pir::int32("num", count)},
                           {.kind = Type::Kind::Tuple, .members = {static_cast<std::size_t>(count), part}}));
}

// A GPU adds repeated positions with atomics, in an order that differs from rank to rank. That is harmless
// for two addends. More are added a part at a time, in which no position repeats.
ValueId add_up(Builder& builder, const Primitive& primitive) {
  const std::int64_t count = primitive.integers[0];
  ValueId total = TensorBuilder(builder).full(primitive.type, 0);
  if (count <= 2) {
    return emit(builder, "scatter", {total, primitive.operands[0], primitive.operands[1]},
                {pir::boolean("overwrite", false)}, primitive.type);
  }
  const std::vector<ValueId> positions = equal_parts(builder, primitive.operands[0], count);
  const std::vector<ValueId> items = equal_parts(builder, primitive.operands[1], count);
  for (std::size_t i = 0; i < items.size(); ++i)
    total =
        emit(builder, "index_add_", {total, positions[i], items[i]}, {pir::int32("axis", 0)}, primitive.type);
  return total;
}

}  // namespace

void append(Builder& builder, Op op) {
  for (const ValueId result : op.results) builder.value(result).stops_gradient = true;
  builder.create(std::move(op));
}

std::vector<ValueId> emit_all(Builder& builder, std::string_view name, std::vector<ValueId> operands,
                              std::vector<Attribute> attributes, const std::vector<Type>& types) {
  std::vector<ValueId> results = builder.add_values(types);
  append(builder, {std::string("pd_op.").append(name), std::move(operands), results, std::move(attributes)});
  return results;
}

ValueId emit(Builder& builder, std::string_view name, std::vector<ValueId> operands,
             std::vector<Attribute> attributes, const Type& type) {
  return emit_all(builder, name, std::move(operands), std::move(attributes), {type})[0];
}

ValueId emit_scalar(Builder& builder, double value, Element element) {
  return emit(builder, "full", {},
              {pir::shape({1}), pir::float64("value", value), pir::dtype(element), pir::cpu_place()},
              Type::tensor(element, {1}));
}

ValueId emit_int_array(Builder& builder, const Integers& values) {
  return emit(builder, "full_int_array", {},
              {pir::int64_list("value", values), pir::dtype(Element::I64), pir::cpu_place()},
              Type::tensor(Element::I64, {std::ssize(values)}));
}

ValueId emit_scale(Builder& builder, ValueId value, ValueId factor, const Type& type) {
  return emit(builder, "scale", {value, factor}, no_bias(), type);
}

ValueId emit_tuple(Builder& builder, const std::vector<ValueId>& members) {
  Type type{.kind = Type::Kind::Tuple};
  for (const ValueId member : members) type.members.push_back(builder.program().type_of(member));
  const ValueId tuple = builder.add_values({type})[0];
  append(builder, {.name = "builtin.combine", .operands = members, .results = {tuple}});
  return tuple;
}

std::vector<ValueId> emit_members(Builder& builder, ValueId tuple) {
  const Op& last = builder.program().ops.back();
  if (last.name == "builtin.combine" && last.results[0] == tuple) return last.operands;
  std::vector<ValueId> members = builder.add_values(builder.program().type_of(tuple).members);
  append(builder, {.name = "builtin.split", .operands = {tuple}, .results = members});
  return members;
}

ValueId emit_sum(Builder& builder, const std::vector<ValueId>& terms) {
  return emit(builder, "add_n", {emit_tuple(builder, terms)}, {}, builder.program().type_of(terms[0]));
}

ValueId emit_slice(Builder& builder, ValueId vector, ValueId starts, ValueId ends, std::int64_t length) {
  const std::vector attributes{pir::int64_list("axes", {0}),
                               pir::int64_list("infer_flags", {length == kDynamic ? -1 : 1}),
                               pir::int64_list("decrease_axis", {})};
  return emit(builder, "slice", {vector, starts, ends}, attributes,
              Type::tensor(builder.program().type_of(vector).element, {length}));
}

ValueId emit_primitive(Builder& builder, const Primitive& primitive) {
  using Kind = Primitive::Kind;
  const Type& type = primitive.type;
  const std::vector<ValueId>& in = primitive.operands;
  const auto op = [&](std::string_view name, std::vector<ValueId> operands,
                      std::vector<Attribute> attributes = {}) {
    return emit(builder, name, std::move(operands), std::move(attributes), type);
  };
  switch (primitive.kind) {
    case Kind::Full:
      return op("full", {},
                {pir::shape(type.dims), pir::float64("value", primitive.number), pir::dtype(type.element),
                 pir::default_place()});
    case Kind::FullLike:
      return op("full_like", {in[0], emit_scalar(builder, primitive.number)},
                {pir::dtype(type.element), pir::default_place()});
    case Kind::Table: return emit_int_array(builder, primitive.integers);
    case Kind::Add: return op("add", in);
    case Kind::Subtract: return op("subtract", in);
    case Kind::Multiply: return op("multiply", in);
    case Kind::Divide: return op("divide", in);
    case Kind::Maximum: return op("maximum", in);
    case Kind::GreaterEqual: return op("greater_equal", in);
    case Kind::Where: return op("where", in);
    case Kind::Abs: return op("abs", in);
    case Kind::Norm: return op("sqrt", {op("squared_l2_norm", in)});
    case Kind::Cast: return op("cast", in, {pir::dtype(type.element)});
    case Kind::Reshape: return op("reshape", {in[0], emit_int_array(builder, type.dims)});
    case Kind::TopK:
      return emit_all(builder, "topk", in,
                      {pir::int32("axis", -1), pir::boolean("largest", true), pir::boolean("sorted", false)},
                      {Type::tensor(builder.program().type_of(in[0]).element, type.dims), type})[1];
    case Kind::Gather: return op("gather", {in[0], in[1], emit_scalar(builder, 0, Element::I32)});
    case Kind::Scatter: return op("scatter", in, {pir::boolean("overwrite", true)});
    case Kind::Concatenate:
      return op("concat", {emit_tuple(builder, in), emit_scalar(builder, 0, Element::I32)});
    case Kind::Slice: {
      const ValueId start = emit_int_array(builder, {primitive.integers[0]});
      return emit_slice(builder, in[0], start, emit_int_array(builder, {primitive.integers[1]}),
                        type.dims[0]);
    }
    case Kind::Prefix: return emit_slice(builder, in[0], emit_int_array(builder, {0}), in[1], kDynamic);
    case Kind::AddUp: return add_up(builder, primitive);
    case Kind::AllReduce: return op("all_reduce", in, group_attributes(primitive));
    case Kind::AllGather: return op("all_gather", in, group_attributes(primitive));
    case Kind::Store: return op("assign_out_", {in[1], in[0]});
    case Kind::Scale:
    case Kind::ScaleInPlace:
      append(builder, {.name = primitive.kind == Kind::Scale ? "pd_op.scale" : "pd_op.scale_",
                       .operands = {in[0], emit_scalar(builder, primitive.number)},
                       .results = {primitive.result},
                       .attributes = no_bias()});
      return primitive.result;
  }
  throw InternalError("Paddle has no such primitive");
}

}  // namespace graphopt::paddle
