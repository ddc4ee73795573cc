#include "frameworks/tensor_builder.hpp"

#include "frameworks/framework.hpp"

namespace graphopt {

ValueId TensorBuilder::emit(const Primitive& primitive) {
  return framework_of(builder_.program()).emit(builder_, primitive);
}

ValueId TensorBuilder::state(const std::string& name, const Type& type) {
  const Framework& framework = framework_of(builder_.program());
  const ValueId state = builder_.add_input(name, type, Origin::State);
  if (framework.counts_on_host && !is_float(type.element)) builder_.value(state).placement = Placement::Host;
  framework.declare_input(builder_, state);
  return state;
}

// Not a primitive, since Paddle's clip_by_norm has only a float32 kernel on a CPU.
ValueId TensorBuilder::clip_by_norm(ValueId value, double limit) {
  const Type scalar = Type::tensor(type_of(value).element, framework_of(builder_.program()).norm_dims);
  const ValueId bound = full(scalar, limit);
  return multiply(value, clipping_factor(emit({Kind::Norm, {value}, scalar}), bound));
}

ValueId TensorBuilder::concatenate(const std::vector<ValueId>& vectors) {
  if (vectors.size() == 1) return vectors[0];
  std::int64_t length = 0;
  for (const ValueId vector : vectors)
    length = length == kDynamic || type_of(vector).is_dynamic() ? kDynamic : length + type_of(vector).dims[0];
  return emit({Kind::Concatenate, vectors, vector_like(vectors[0], length)});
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
