#pragma once

// Predicated arithmetic for a step that differs at each stage of a ramp. It has no branches: stages differ by
// lengths from a table, and by factors of exactly 0 or 1, which round nothing.

#include <map>
#include <tuple>

#include "dgc/dgc.hpp"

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

  /// The mean over the ranks, of `shares` that `share_of_mean` has scaled.
  ValueId finish_mean(ValueId shares, const RankGroup& group);

  [[nodiscard]] bool starts_dense() const { return stages_.front().sparsity == 0; }

  /// A scalar that is `dense` before the ramp begins and `sparse` from then on.
  ValueId switched(Element element, double dense, double sparse);
  ValueId times(ValueId value, double dense, double sparse);

 private:
  const std::vector<DgcStage>& stages_;
  ValueId is_sparse_ = kNone;
  ValueId stage_ = kNone;
  ValueId ranks_ = kNone;  ///< Counted at each step, if the program is for any number.
  std::map<std::tuple<Element, double, double>, ValueId> switched_;
};

/// What each rank scales its vector by. If their number is not known, the sum is divided instead.
inline double share_of_mean(const RankGroup& group) {
  return 1 / static_cast<double>(std::max<std::int64_t>(group.ranks, 1));
}

/// What a rank sends of one compressed gradient.
struct SparseGradient {
  std::int64_t elements = 0;
  ValueId positions = kNone;
  ValueId entries = kNone;
  ValueId spread = kNone;  ///< The same with zeros between them; needed only if some stage does not gather.
};

/// By one all-reduce. The vectors have one element type.
std::vector<ValueId> average_dense(StagedMath& math, const RankGroup& group,
                                   const std::vector<ValueId>& vectors);

/// By two all-gathers, or by one all-reduce. A ramp that has both kinds of stage makes all three calls at
/// every step, and those that a stage does not use carry one element.
std::vector<ValueId> average_selected(StagedMath& math, const DgcSettings& settings,
                                      const std::vector<SparseGradient>& selections);

}  // namespace graphopt
