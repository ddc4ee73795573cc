#pragma once

// Layers that move elements by position. Each `put` is the transpose of its `take`, and so its gradient. It
// combines the values into the target by a reduction, or with none overwrites.

#include "kernels/emitter.hpp"

namespace graphopt::kernels {

/// `vector` along one axis of `like`, to which it then broadcasts.
View along(const View& vector, const View& like, Index axis);

/// Whole slices, as `source[:, indices]`.
void take(Emitter& emit, const View& output, const View& source, Index axis, const View& indices,
          bool wraps = false);
void put(Emitter& emit, const View& target, Index axis, const View& indices, const View& values,
         Reduction reduction);

/// One element for each index, as NumPy's take_along_axis.
void take_along(Emitter& emit, const View& output, const View& source, Index axis, const View& indices,
                bool wraps = false);
void put_along(Emitter& emit, const View& target, Index axis, const View& indices, const View& values,
               Reduction reduction);

/// NumPy's advanced indexing, with an index or an absent view for each leading axis.
Dims indexed_shape(const View& source, const std::vector<View>& indices);
void take_at(Emitter& emit, const View& output, const View& source, const std::vector<View>& indices);
void put_at(Emitter& emit, const View& target, const std::vector<View>& indices, const View& values,
            Reduction reduction);

/// Where `mask` is true, the output gets the next element of `values`, and elsewhere that of `rest`.
void put_in_turn(Emitter& emit, const View& output, const View& rest, const View& mask, const View& values);

void embedding_gradient(Emitter& emit, const View& table, const View& gradient, const View& indices,
                        Index padding);

void concatenate(Emitter& emit, const View& output, const std::vector<View>& parts, Index axis);

/// Zeros what is below the diagonal `shift`, or above it.
void keep_triangle(Emitter& emit, const View& output, const View& input, Index shift, bool is_upper);

/// Two views of which the second broadcasts to the first.
struct Repetition {
  View whole;
  View unit;
};

/// For a tensor that is `unit` repeated along each axis: as a whole, or element by element.
Repetition as_repetition(const View& whole, const View& unit, bool by_element = false);

/// `before` is the padding at the start of each of the last axes. A negative amount cuts.
void pad_with(Emitter& emit, const View& output, const View& input, const Dims& before, F value);
void unpad(Emitter& emit, const View& output, const View& padded, Dims before);

}  // namespace graphopt::kernels
