#pragma once

// Reductions, scans and sorts along axes. No axes means all of them, and an output may keep them or not.

#include "kernels/emitter.hpp"

namespace graphopt::kernels {

/// `view`'s shape with 1 on these axes.
Dims reduced_shape(const View& view, const Dims& axes);

/// `reduced`, with the axes of `like` that it has lost put back at size 1.
inline View with_axes(const View& reduced, const View& like, const Dims& axes) {
  return reduced.reshaped(reduced_shape(like, axes));
}

/// `view`, converted to the type of a result if that would change its values.
View as_terms_of(Emitter& emit, const View& view, Element result);

/// `terms` has the shape of `like`.
void reduce_over(Emitter& emit, const View& output, F terms, const View& like, const Dims& axes,
                 Reduction reduction);
void sum_over(Emitter& emit, const View& output, F terms, const View& like, const Dims& axes,
              bool takes_mean);

/// The sum of squared deviations over the count less `correction`. Returns the mean, with its axes kept.
View variance(Emitter& emit, const View& output, const View& input, const Dims& axes, double correction);
void p_norm(Emitter& emit, const View& output, F terms, const View& like, const Dims& axes, double order);

/// The maximum or the minimum, and the first place where it is. `values` may be absent.
void find_extreme(Emitter& emit, const View& values, const View& positions, const View& input, Index axis,
                  Reduction reduction);

/// The shift for a stable softmax: each row's maximum, or 0 if that is infinite.
View row_offsets(Emitter& emit, const View& input, const Dims& axes);

/// log(sum(exp(input))), in two terms. Their sum would round away the second where the scores are large.
struct LogSumExp {
  View largest;
  View rest;

  [[nodiscard]] Formula subtract_from(const View& scores) const { return scores - largest - rest; }
};

/// It keeps the axes.
LogSumExp log_sum_exp(Emitter& emit, const View& input, const Dims& axes);

void scan(Emitter& emit, const View& output, const View& input, Index axis, Reduction reduction);

/// Outputs that are shorter than the input get the first so many.
void sort(Emitter& emit, const View& values, const View& positions, const View& input, Index axis,
          bool descends);

/// For one long vector, and a count that is known only when the step runs.
void top_k(Emitter& emit, const View& values, const View& positions, const View& vector, const View& count);

}  // namespace graphopt::kernels
