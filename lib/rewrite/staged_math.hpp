#pragma once

// Arithmetic for a step that behaves in another way at each stage of a ramp. It is straight-line code:
// stages differ by lengths from a table and by factors of exactly 0 or 1, which change no bit.

#include <map>
#include <tuple>

#include "rewrite/dgc.hpp"

namespace graphopt {

class StagedMath {
 public:
  StagedMath(Builder& target, const std::vector<DgcStage>& stages);

  /// Works out the stage from `counter`, which then counts this step. It comes before what depends on it.
  void advance(ValueId counter);

  [[nodiscard]] const Type& type_of(ValueId value) const { return builder.program().type_of(value); }
  ValueId add(ValueId left, ValueId right);
  ValueId subtract(ValueId left, ValueId right);
  ValueId multiply(ValueId left, ValueId right);
  ValueId times(ValueId value, double factor);
  ValueId flatten(ValueId value, Element element);
  ValueId shape_like(ValueId vector, ValueId like);

  /// The present stage's entry.
  ValueId look_up(const std::vector<std::int64_t>& table);

  [[nodiscard]] bool starts_dense() const { return stages_.front().sparsity == 0; }

  /// A scalar that is `dense` before the ramp begins and `sparse` from then on.
  ValueId switched(Element element, double dense, double sparse);
  ValueId times(ValueId value, double dense, double sparse);

  Builder& builder;
  const TensorBuilder& ops;

 private:
  const std::vector<DgcStage>& stages_;
  ValueId is_sparse_ = kNone;
  ValueId stage_ = kNone;
  std::map<std::tuple<Element, double, double>, ValueId> switched_;
};

}  // namespace graphopt
