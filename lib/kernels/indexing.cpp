// Layers that move elements by position.

#include <limits>

#include "kernels/layers.hpp"

namespace graphopt::kernels {

void take(Emitter& emit, const View& output, const View& source, Index axis, const View& indices) {
  const int at = source.axis(axis);
  View start = source.selected(at, 0);
  View spread = indices;
  for (int i = 0; i < indices.rank; ++i) start = start.unsqueezed(at);
  for (int i = at + 1; i < source.rank; ++i) spread = spread.unsqueezed(-1);
  emit.gather(output.reshaped(broadcast_dims(start.shape(), spread.shape())), start,
              {{spread, source.dims[at], source.strides[at]}});
}

void take_along(Emitter& emit, const View& output, const View& source, Index axis, const View& indices) {
  const int at = source.axis(axis);
  View start = source;
  for (int i = 0; i < source.rank; ++i) start = start.sliced(i, 0, i == at ? 1 : indices.dim(i));
  emit.gather(output, start, {{indices, source.dims[at], source.strides[at]}});
}

void embedding_gradient(Emitter& emit, const View& table, const View& gradient, const View& indices,
                        Index padding) {
  const View sums =
      table.element == Element::F16 || table.element == Element::BF16 ? emit.scratch(table.shape()) : table;
  const View rows = emit.contiguous(gradient, sums.element).reshaped({indices.elements(), table.dim(1)});
  emit.assign(sums, 0);
  emit.scatter(sums, 0, emit.reshape(indices, {indices.elements(), 1}), rows, true);
  if (padding >= 0) emit.assign(sums.selected(0, padding), 0);
  emit.assign(table, sums);
}

void concatenate(Emitter& emit, const View& output, const std::vector<View>& parts, Index axis) {
  Index start = 0;
  for (const View& part : parts) {
    if (part.elements() == 0) continue;
    emit.assign(output.sliced(axis, start, part.dim(axis)), part);
    start += part.dim(axis);
  }
  if (start != output.dim(axis) && output.elements() > 0) fail("its operands do not fill its result");
}

void top_k(Emitter& emit, const View& values, const View& positions, const View& vector, const View& count) {
  if (vector.rank != 1 || vector.element == Element::F64 || !is_float(vector.element))
    cannot_run("it has a kernel only for a vector of float32 or less");
  if (positions.rank != 1 || positions.element != Element::I64 || positions.dims[0] > vector.dims[0] ||
      vector.dims[0] > std::numeric_limits<int>::max() || count.elements() != 1)
    fail("its result does not fit its operands");
  if (positions.elements() == 0) return;
  emit.emit({TopK{}, {positions, emit.contiguous(vector, Element::F32), count}});
  take(emit, values, vector, 0, positions);
}

}  // namespace graphopt::kernels
