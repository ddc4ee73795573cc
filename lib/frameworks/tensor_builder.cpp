#include "frameworks/tensor_builder.hpp"

#include "frameworks/framework.hpp"

namespace graphopt {

TensorBuilder::TensorBuilder(Builder& builder)
    : builder_(builder), framework_(framework_of(builder.program())) {}

ValueId TensorBuilder::emit(const Primitive& primitive) {
  return framework_.tensors.emit(builder_, primitive);
}

Type TensorBuilder::vector_like(ValueId value, std::int64_t length) const {
  return Type::tensor(type_of(value).element, {length});
}

ValueId TensorBuilder::state(const std::string& name, const Type& type) {
  const ValueId state = builder_.add_input(name, type, Origin::State);
  if (framework_.tensors.counts_on_host && !is_float(type.element))
    builder_.value(state).placement = Placement::Host;
  framework_.declare_input(builder_, state);
  return state;
}

ValueId TensorBuilder::table(const Integers& values) {
  return emit(
      {.kind = Kind::Table, .type = Type::tensor(Element::I64, {std::ssize(values)}), .integers = values});
}

ValueId TensorBuilder::binary(Kind kind, ValueId a, ValueId b) {
  const Type& larger = type_of(type_of(b).elements() > type_of(a).elements() ? b : a);
  return emit(
      {kind, {a, b}, Type::tensor(kind == Kind::GreaterEqual ? Element::Bool : larger.element, larger.dims)});
}

ValueId TensorBuilder::cast(ValueId value, Element element) {
  if (type_of(value).element == element) return value;
  return emit({Kind::Cast, {value}, Type::tensor(element, type_of(value).dims)});
}

ValueId TensorBuilder::reshape(ValueId value, const Integers& dims) {
  if (type_of(value).dims == dims) return value;
  return emit({Kind::Reshape, {value}, Type::tensor(type_of(value).element, dims)});
}

ValueId TensorBuilder::clipping_factor(ValueId norm, ValueId limit) {
  return binary(Kind::Divide, limit, binary(Kind::Maximum, norm, limit));
}

// Not a primitive, since Paddle's clip_by_norm has only a float32 kernel on a CPU.
ValueId TensorBuilder::clip_by_norm(ValueId value, double limit) {
  const Type scalar = Type::tensor(type_of(value).element, framework_.tensors.norm_dims);
  const ValueId bound = full(scalar, limit);
  return multiply(value, clipping_factor(emit({Kind::Norm, {value}, scalar}), bound));
}

ValueId TensorBuilder::top_k(ValueId vector, ValueId count) {
  return emit({Kind::TopK, {vector, count}, Type::tensor(Element::I64, {kDynamic})});
}

ValueId TensorBuilder::gather(ValueId vector, ValueId positions) {
  return emit(
      {Kind::Gather, {vector, positions}, Type::tensor(type_of(vector).element, type_of(positions).dims)});
}

ValueId TensorBuilder::scatter(ValueId vector, ValueId positions, ValueId items) {
  return emit({Kind::Scatter, {vector, positions, items}, type_of(vector)});
}

ValueId TensorBuilder::concatenate(const std::vector<ValueId>& vectors) {
  if (vectors.size() == 1) return vectors[0];
  std::int64_t length = 0;
  for (const ValueId vector : vectors)
    length = length == kDynamic || type_of(vector).is_dynamic() ? kDynamic : length + type_of(vector).dims[0];
  return emit({Kind::Concatenate, vectors, vector_like(vectors[0], length)});
}

ValueId TensorBuilder::slice(ValueId vector, std::int64_t start, std::int64_t length) {
  return emit({Kind::Slice, {vector}, vector_like(vector, length), 0, {start, start + length}});
}

ValueId TensorBuilder::prefix(ValueId vector, ValueId count) {
  return emit({Kind::Prefix, {vector, count}, vector_like(vector, kDynamic)});
}

ValueId TensorBuilder::add_up(std::int64_t length, ValueId positions, ValueId items, std::int64_t parts) {
  return emit({Kind::AddUp, {positions, items}, vector_like(items, length), 0, {parts}});
}

ValueId TensorBuilder::all_reduce(ValueId vector, const RankGroup& group) {
  return emit({.kind = Kind::AllReduce, .operands = {vector}, .type = type_of(vector), .group = group});
}

ValueId TensorBuilder::all_gather(ValueId vector, const RankGroup& group) {
  const std::int64_t length = type_of(vector).is_dynamic() ? kDynamic : group.ranks * type_of(vector).dims[0];
  return emit(
      {.kind = Kind::AllGather, .operands = {vector}, .type = vector_like(vector, length), .group = group});
}

void TensorBuilder::scale_instead_of(const Op& op, double factor) {
  for (Slot slot = 0; slot < op.operands.size(); ++slot) {
    const Kind kind = op.facts.may_write(slot) ? Kind::ScaleInPlace : Kind::Scale;
    emit({.kind = kind, .operands = {op.operands[slot]}, .number = factor, .result = op.results[slot]});
  }
}

}  // namespace graphopt
