#include "rewrite/staged_math.hpp"

#include "frameworks/framework.hpp"

namespace graphopt {

using Binary = TensorBuilder::Binary;

StagedMath::StagedMath(Builder& target, const std::vector<DgcStage>& stages)
    : builder(target), ops(framework_of(target.program()).arithmetic()), stages_(stages) {}

void StagedMath::advance(ValueId counter) {
  stage_ = ops.integers(builder, {0});
  for (std::size_t i = 1; i < stages_.size(); ++i) {
    const ValueId reached =
        ops.binary(builder, Binary::GreaterEqual, counter, ops.integers(builder, {stages_[i].first_step}));
    if (i == 1) is_sparse_ = reached;
    stage_ = add(stage_, ops.cast(builder, reached, Element::I64));
  }
  ops.store(builder, counter, add(counter, ops.integers(builder, {1})));
}

ValueId StagedMath::add(ValueId left, ValueId right) { return ops.binary(builder, Binary::Add, left, right); }
ValueId StagedMath::subtract(ValueId left, ValueId right) {
  return ops.binary(builder, Binary::Subtract, left, right);
}
ValueId StagedMath::multiply(ValueId left, ValueId right) {
  return ops.binary(builder, Binary::Multiply, left, right);
}

ValueId StagedMath::times(ValueId value, double factor) {
  return factor == 1 ? value
                     : multiply(value, ops.full(builder, Type::tensor(type_of(value).element, {1}), factor));
}

ValueId StagedMath::flatten(ValueId value, Element element) {
  return ops.cast(builder, ops.reshape(builder, value, {type_of(value).elements()}), element);
}

ValueId StagedMath::shape_like(ValueId vector, ValueId like) {
  return ops.reshape(builder, ops.cast(builder, vector, type_of(like).element), type_of(like).dims);
}

ValueId StagedMath::look_up(const std::vector<std::int64_t>& table) {
  return ops.gather(builder, ops.integers(builder, table), stage_);
}

ValueId StagedMath::switched(Element element, double dense, double sparse) {
  const auto [entry, is_new] = switched_.try_emplace({element, dense, sparse});
  if (is_new) {
    const ValueId on = ops.cast(builder, is_sparse_, element);
    const ValueId off = subtract(ops.full(builder, Type::tensor(element, {1}), 1), on);
    const ValueId if_sparse = times(on, sparse);
    entry->second = add(if_sparse, times(off, dense));
  }
  return entry->second;
}

ValueId StagedMath::times(ValueId value, double dense, double sparse) {
  return starts_dense() ? multiply(value, switched(type_of(value).element, dense, sparse))
                        : times(value, sparse);
}

}  // namespace graphopt
