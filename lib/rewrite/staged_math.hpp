#pragma once

// Predicated arithmetic for a step that differs at each stage of a ramp. It has no branches: stages differ by
// lengths from a table, and by factors of exactly 0 or 1, which round nothing.

#include <map>
#include <tuple>

#include "rewrite/dgc.hpp"

namespace graphopt {

class StagedMath : public TensorBuilder {
 public:
  StagedMath(Builder& builder, const std::vector<DgcStage>& stages)
      : TensorBuilder(builder), stages_(stages) {}

  /// Computes the stage from `counter`, and increments that. Call it before `look_up` and `switched`.
  void advance(ValueId counter);

  ValueId times(ValueId value, double factor);
  ValueId flatten(ValueId value, Element element);
  ValueId shape_like(ValueId vector, ValueId like);

  /// The present stage's entry.
  ValueId look_up(const Integers& entries);

  [[nodiscard]] bool starts_dense() const { return stages_.front().sparsity == 0; }

  /// A scalar that is `dense` before the ramp begins and `sparse` from then on.
  ValueId switched(Element element, double dense, double sparse);
  ValueId times(ValueId value, double dense, double sparse);

 private:
  const std::vector<DgcStage>& stages_;
  ValueId is_sparse_ = kNone;
  ValueId stage_ = kNone;
  std::map<std::tuple<Element, double, double>, ValueId> switched_;
};

}  // namespace graphopt
