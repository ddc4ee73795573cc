#include "dgc/staged_math.hpp"

namespace graphopt {

void StagedMath::advance(ValueId counter) {
  stage_ = table({0});
  for (std::size_t i = 1; i < stages_.size(); ++i) {
    const ValueId reached = greater_equal(counter, table({stages_[i].first_step}));
    if (i == 1) is_sparse_ = reached;
    stage_ = add(stage_, cast(reached, Element::I64));
  }
  store(counter, add(counter, table({1})));
}

ValueId StagedMath::times(ValueId value, double factor) {
  return factor == 1 ? value : multiply(value, full(Type::tensor(type_of(value).element, {1}), factor));
}

ValueId StagedMath::flatten(ValueId value, Element element) {
  return cast(reshape(value, {type_of(value).elements()}), element);
}

ValueId StagedMath::shape_like(ValueId vector, ValueId like) {
  return reshape(cast(vector, type_of(like).element), type_of(like).dims);
}

ValueId StagedMath::look_up(const Integers& entries) { return gather(table(entries), stage_); }

ValueId StagedMath::switched(Element element, double dense, double sparse) {
  const auto [entry, is_new] = switched_.try_emplace({element, dense, sparse});
  if (is_new) {
    const ValueId on = cast(is_sparse_, element);
    const ValueId off = subtract(full(Type::tensor(element, {1}), 1), on);
    const ValueId if_sparse = times(on, sparse);
    entry->second = add(if_sparse, times(off, dense));
  }
  return entry->second;
}

ValueId StagedMath::times(ValueId value, double dense, double sparse) {
  return starts_dense() ? multiply(value, switched(type_of(value).element, dense, sparse))
                        : times(value, sparse);
}

ValueId StagedMath::finish_mean(ValueId shares, const RankGroup& group) {
  if (group.ranks > 0) return all_reduce(shares, group);
  if (ranks_ == kNone) ranks_ = all_reduce(full(Type::tensor(Element::F32, {1}), 1), group);
  return divide(all_reduce(shares, group), cast(ranks_, type_of(shares).element));
}

}  // namespace graphopt
