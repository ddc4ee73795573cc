// TensorBuilder's primitives as ATen ops.

#include "frameworks/aten/aten.hpp"
#include "support/assert.hpp"

namespace graphopt::aten {
namespace {

bool is_on_host(const Builder& builder, ValueId value) { return !builder.program().is_on_device(value); }

// Counters and tables stay on the host, with all that is computed from them alone. The host needs them to
// size later kernels, and reading one from the device would make it wait.
std::vector<ValueId> emit_op(Builder& builder, const char* name, const std::vector<ValueId>& operands,
                             std::vector<Attribute> attributes, const std::vector<Type>& types) {
  const bool on_host =
      operands.empty()
          ? framework().ops.at(name).length_role == LengthRole::Table
          : std::ranges::all_of(operands, [&](ValueId value) { return is_on_host(builder, value); });
  std::vector<ValueId> results = builder.add_values(types);
  for (const ValueId result : results)
    builder.value(result).placement = on_host ? Placement::Host : Placement::Device;
  append(builder,
         {.name = name, .operands = operands, .results = results, .attributes = std::move(attributes)});
  return results;
}

std::vector<Attribute> group_attributes(const RankGroup& group) {
  std::vector<Attribute> attributes{{"group_size", group.ranks}};
  if (!group.name.empty()) attributes.push_back({"group_name", group.name});
  return attributes;
}

}  // namespace

Attribute dtype(Element element) {
  return {"dtype", AttributeDict{{"dtype", std::string(dtype_name(element))}}};
}

ValueId emit_primitive(Builder& builder, const Primitive& primitive) {
  using Kind = Primitive::Kind;
  const Type& type = primitive.type;
  const Attribute axis{"dim", 0};
  const AttributeValue next_operand = AttributeDict();
  std::vector<ValueId> operands = primitive.operands;
  const auto op = [&](const char* name, std::vector<Attribute> attributes = {}) {
    return emit_op(builder, name, operands, std::move(attributes), {type})[0];
  };
  const auto binary = [&](const char* name) {
    // A device's kernel takes a host tensor only if it has no axes.
    ValueId& scalar = operands[is_on_host(builder, operands[0]) ? 0 : 1];
    if (is_on_host(builder, operands[0]) != is_on_host(builder, operands[1]))
      scalar = TensorBuilder(builder).reshape(scalar, {});
    return op(name);
  };
  if (primitive.kind == Kind::TopK || primitive.kind == Kind::Prefix)  // ATen takes the count as a number
    operands[1] =
        emit_op(builder, "aten._local_scalar_dense.default", {operands[1]}, {}, {parse_type("opaque")})[0];

  switch (primitive.kind) {
    case Kind::Full:
      return op("aten.full.default",
                {{"size", type.dims}, {"fill_value", primitive.number}, dtype(type.element)});
    case Kind::FullLike: return op("aten.full_like.default", {{"fill_value", primitive.number}});
    case Kind::Table: return op("graphopt.integers.default", {{"values", primitive.integers}});
    case Kind::Add: return binary("aten.add.Tensor");
    case Kind::Subtract: return binary("aten.sub.Tensor");
    case Kind::Multiply: return binary("aten.mul.Tensor");
    case Kind::Divide: return binary("aten.div.Tensor");
    case Kind::Maximum: return binary("aten.maximum.default");
    case Kind::GreaterEqual: return binary("aten.ge.Tensor");
    case Kind::Where: return op("aten.where.self");
    case Kind::Abs: return op("aten.abs.default");
    case Kind::Norm: return op("aten.linalg_vector_norm.default");
    case Kind::Cast: return op("aten._to_copy.default", {dtype(type.element)});
    case Kind::Reshape: return op("aten.reshape.default", {{"shape", type.dims}});
    case Kind::TopK:
      return emit_op(builder, "aten.topk.default", operands, {{"k", next_operand}, {"sorted", false}},
                     {Type::tensor(builder.program().type_of(operands[0]).element, type.dims), type})[1];
    case Kind::Gather: return op("aten.index_select.default", {axis});
    case Kind::Scatter: return op("aten.scatter.src", {axis});
    case Kind::Concatenate:
      return op("aten.cat.default", {{"tensors", AttributeList(operands.size(), next_operand)}});
    case Kind::Slice:
      return op("aten.slice.Tensor",
                {axis, {"start", primitive.integers[0]}, {"end", primitive.integers[1]}});
    case Kind::Prefix: return op("aten.slice.Tensor", {axis, {"start", 0}, {"end", next_operand}});
    case Kind::AddUp:
      return op("graphopt.add_up.default", {{"length", type.dims[0]}, {"parts", primitive.integers[0]}});
    case Kind::AllReduce: return op("graphopt.all_reduce.default", group_attributes(primitive.group));
    case Kind::AllGather: return op("graphopt.all_gather.default", group_attributes(primitive.group));
    case Kind::Store: emit_op(builder, "aten.copy_.default", operands, {}, {}); return kNone;
    case Kind::Scale:
    case Kind::ScaleInPlace:
      append(builder, {.name = primitive.kind == Kind::Scale ? "aten.mul.Scalar" : "aten.mul_.Scalar",
                       .operands = operands,
                       .results = {primitive.result},
                       .attributes = {{"other", primitive.number}}});
      return primitive.result;
  }
  throw InternalError("ATen has no such primitive");
}

void fill_other_results(Builder& builder, const Op& op, ValueId like) {
  if (!op.facts.dim_orders.empty())  // the op that was just appended defines result 0
    builder.op(builder.program().op_count() - 1).facts.dim_orders = {op.facts.dim_orders[0]};
  for (Slot slot = 1; slot < op.results.size(); ++slot) {
    append(builder, {.name = "aten.ones_like.default",
                     .operands = {like},
                     .results = {op.results[slot]},
                     .attributes = {dtype(builder.program().type_of(op.results[slot]).element)}});
  }
}

}  // namespace graphopt::aten
