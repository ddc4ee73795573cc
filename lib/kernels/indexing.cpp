#include "kernels/indexing.hpp"

#include <algorithm>

#include "kernels/reductions.hpp"

namespace graphopt::kernels {
namespace {

/// The indexed axes give way to the indices' own: in their place if they are adjacent, and otherwise in
/// front.
struct IndexedAxes {
  Dims axes;
  Dims shape;  ///< That the indices broadcast to.
  int place = 0;

  IndexedAxes(const View& tensor, const std::vector<View>& indices) {
    for (std::size_t i = 0; i < indices.size(); ++i) {
      if (!indices[i]) continue;
      require(indices[i].element != Element::Bool && indices[i].element != Element::U8, "indexing by a mask");
      axes.push_back(tensor.axis(static_cast<Index>(i)));
      shape = broadcast_dims(shape, indices[i].shape());
    }
    if (axes.empty()) fail("the op has no index");
    if (axes.back() - axes.front() + 1 == std::ssize(axes)) place = static_cast<int>(axes.front());
  }
};

/// The positions in the flattened indexed axes, with -1 for one that is out of range.
View flat_positions(Emitter& emit, const View& target, const std::vector<View>& indices,
                    const IndexedAxes& indexed) {
  const View positions = emit.computed(0, indexed.shape, Element::I64);
  for (const Index axis : indexed.axes) {
    const View& index = indices[static_cast<std::size_t>(axis)];
    const auto size = static_cast<double>(target.dim(axis));
    emit.limit_indices(index, target.dim(axis));
    const Formula wrapped = index + less(index, 0) * size;
    const Formula fits = at_most(0, wrapped) * less(wrapped, size) * at_most(0, positions);
    emit.assign(positions, choose(fits, positions * size + wrapped, -1));
  }
  return positions;
}

/// In half precision a long sum would stop growing.
bool would_round(const View& target, Reduction reduction) {
  return reduction != Reduction::None && is_float(target.element) && bytes_of(target.element) < 4;
}

/// `mask` broadcasts along the last `inner` axes of the target.
void put_under_mask(Emitter& emit, const View& target, const View& mask, Index inner, const View& values,
                    bool adds) {
  View spread = values;
  while (spread.rank > inner && spread.dims[0] == 1) spread = spread.selected(0, 0);
  if (spread.rank > inner) {
    require(spread.rank == inner + 1 && mask.rank == target.rank, "such values under a mask");
    Dims shape(target.dims + target.rank - inner, target.dims + target.rank);
    shape.insert(shape.begin(), spread.dims[0]);
    const View rows = spread.broadcast(shape);
    spread = emit.scratch(target.shape(), target.element);
    put_in_turn(emit, spread, target, mask, rows);
  }
  emit.assign(target, choose(mask, adds ? target + spread : spread, target));
}

}  // namespace

View along(const View& vector, const View& like, Index axis) {
  Dims shape(static_cast<std::size_t>(like.rank), 1);
  shape[static_cast<std::size_t>(like.axis(axis))] = vector.elements();
  return vector.reshaped(shape);
}

void take(Emitter& emit, const View& output, const View& source, Index axis, const View& indices,
          bool wraps) {
  if (output.elements() == 0) return;
  const int at = source.axis(axis);
  View start = source.selected(at, 0);
  View spread = indices;
  for (int i = 0; i < indices.rank; ++i) start = start.unsqueezed(at);
  for (int i = at + 1; i < source.rank; ++i) spread = spread.unsqueezed(-1);
  emit.gather(output.reshaped(broadcast_dims(start.shape(), spread.shape())), start,
              {{spread, source.dims[at], source.strides[at]}}, wraps);
}

void put(Emitter& emit, const View& target, Index axis, const View& indices, const View& values,
         Reduction reduction) {
  std::vector<View> list(static_cast<std::size_t>(target.axis(axis)));
  list.push_back(indices);
  put_at(emit, target, list, values, reduction);
}

void take_along(Emitter& emit, const View& output, const View& source, Index axis, const View& indices,
                bool wraps) {
  if (output.elements() == 0) return;
  const int at = source.axis(axis);
  View start = source;
  for (int i = 0; i < source.rank; ++i) start = start.sliced(i, 0, i == at ? 1 : indices.dim(i));
  emit.gather(output, start, {{indices, source.dims[at], source.strides[at]}}, wraps);
}

void put_along(Emitter& emit, const View& target, Index axis, const View& indices, const View& values,
               Reduction reduction) {
  if (indices.elements() == 0) return;
  View part = target;
  View source = values.rank == 0 ? values.broadcast(indices.shape()) : values;
  for (int i = 0; i < target.rank; ++i) {
    source = source.sliced(i, 0, indices.dim(i));
    if (i != target.axis(axis)) part = part.sliced(i, 0, indices.dim(i));
  }
  if (!would_round(target, reduction)) return emit.scatter(part, axis, indices, source, reduction);
  const View totals = emit.contiguous(part, Element::F32);
  emit.scatter(totals, axis, indices, emit.contiguous(source, Element::F32), reduction);
  emit.assign(part, totals);
}

Dims indexed_shape(const View& source, const std::vector<View>& indices) {
  const IndexedAxes indexed(source, indices);
  Dims shape = source.shape();
  for (std::size_t i = indexed.axes.size(); i-- > 0;) shape.erase(shape.begin() + indexed.axes[i]);
  shape.insert(shape.begin() + indexed.place, indexed.shape.begin(), indexed.shape.end());
  return shape;
}

void take_at(Emitter& emit, const View& output, const View& source, const std::vector<View>& indices) {
  const IndexedAxes indexed(source, indices);
  if (output.elements() == 0) return;
  View start = source;
  for (std::size_t i = indexed.axes.size(); i-- > 0;) start = start.selected(indexed.axes[i], 0);
  std::vector<Emitter::Lookup> lookups;
  for (const Index axis : indexed.axes) {
    View index = indices[static_cast<std::size_t>(axis)];
    for (int i = indexed.place; i < start.rank; ++i) index = index.unsqueezed(-1);
    lookups.push_back({index, source.dims[axis], source.strides[axis]});
  }
  while (start.rank < output.rank) start = start.unsqueezed(indexed.place);
  emit.gather(output, start, lookups, true);
}

// Both sides become matrices, with a row for each position.
void put_at(Emitter& emit, const View& target, const std::vector<View>& indices, const View& values,
            Reduction reduction) {
  const auto is_given = [](const View& index) { return static_cast<bool>(index); };
  if (std::ranges::count_if(indices, is_given) == 1 && indices.back().element == Element::Bool) {
    View mask = indices.back();
    const Index inner = target.rank - (std::ssize(indices) - 1) - mask.rank;
    for (Index i = 0; i < inner; ++i) mask = mask.unsqueezed(-1);
    return put_under_mask(emit, target, mask, inner, values, reduction == Reduction::Sum);
  }
  const IndexedAxes indexed(target, indices);
  const Index count = std::ssize(indexed.axes);
  View rows = target;
  for (Index i = 0; i < count; ++i) rows = rows.moved(indexed.axes[static_cast<std::size_t>(i)], i);
  const Index width = product({rows.dims + count, rows.dims + rows.rank});
  const Dims shape = indexed_shape(target, indices);
  if (product(shape) == 0) return;
  View terms = values.broadcast(shape);
  for (Index i = 0; i < std::ssize(indexed.shape); ++i) terms = terms.moved(indexed.place + i, i);

  const Dims matrix{rows.elements() / width, width};
  const bool widens = would_round(rows, reduction);
  const Element element = widens ? Element::F32 : rows.element;
  const View staged = !widens && rows.reshaped(matrix) ? rows : emit.computed(rows, rows.shape(), element);
  if (terms.element != element) terms = emit.contiguous(terms, element);
  const View positions = flat_positions(emit, target, indices, indexed);
  emit.scatter(staged.reshaped(matrix), 0, positions.reshaped({positions.elements(), 1}),
               emit.reshape(terms, {positions.elements(), width}), reduction);
  emit.assign(rows, staged);
}

void put_in_turn(Emitter& emit, const View& output, const View& rest, const View& mask, const View& values) {
  if (values.elements() == 0) return emit.assign(output, rest);
  const View spread = mask.broadcast(output.shape());
  const View counts = emit.scratch({output.elements()}, Element::I64);
  scan(emit, counts, emit.reshape(spread, counts.shape()), 0, Reduction::Sum);
  emit.assign(counts, maximum(counts - 1, 0));
  const View taken = emit.scratch(counts.shape(), values.element);
  take(emit, taken, emit.reshape(values, {values.elements()}), 0, counts);
  emit.assign(output, choose(spread, taken.reshaped(output.shape()), rest));
}

void embedding_gradient(Emitter& emit, const View& table, const View& gradient, const View& indices,
                        Index padding) {
  emit.assign(table, 0);
  put(emit, table, 0, indices, gradient, Reduction::Sum);
  if (padding >= 0) emit.assign(table.selected(0, padding), 0);
}

void concatenate(Emitter& emit, const View& output, const std::vector<View>& parts, Index axis) {
  Index start = 0;
  for (const View& part : parts) {
    if (part.elements() == 0) continue;
    emit.assign(output.sliced(axis, start, part.dim(axis)), part);
    start += part.dim(axis);
  }
  if (output.elements() > 0 && start != output.dim(axis)) fail("the op's operands do not fill its result");
}

void keep_triangle(Emitter& emit, const View& output, const View& input, Index shift, bool is_upper) {
  const Formula edge = emit.iota(input.dim(-2)).unsqueezed(1) + static_cast<double>(shift);
  const View columns = emit.iota(input.dim(-1));
  const View is_kept = emit.computed(is_upper ? at_most(edge, columns) : at_most(columns, edge),
                                     {input.dim(-2), input.dim(-1)}, Element::Bool);
  emit.assign(output, choose(is_kept, input, 0));
}

Repetition as_repetition(const View& whole, const View& unit, bool by_element) {
  if (whole.elements() == 0 && unit.elements() == 0) return {whole.reshaped({0}), unit.reshaped({0})};
  Dims long_shape;
  Dims short_shape;
  const auto add_axis = [&](Index size, bool is_repeat) {
    if (size == 1) return;
    long_shape.push_back(size);
    short_shape.push_back(is_repeat ? 1 : size);
  };
  for (int axis = -whole.rank; axis < 0; ++axis) {
    const Index size = axis < -unit.rank ? 1 : std::max<Index>(unit.dim(axis), 1);
    add_axis(by_element ? size : whole.dim(axis) / size, !by_element);
    add_axis(by_element ? whole.dim(axis) / size : size, by_element);
  }
  return {whole.reshaped(long_shape), unit.reshaped(short_shape)};
}

void pad_with(Emitter& emit, const View& output, const View& input, const Dims& before, F value) {
  View inside = output;
  View kept = input;
  for (std::size_t i = 0; i < before.size(); ++i) {
    const Index axis = static_cast<Index>(i) - std::ssize(before);
    const Index shift = std::clamp(before[i], -input.dim(axis), output.dim(axis));
    const Index start = std::max<Index>(shift, 0);
    const Index count = std::min(output.dim(axis), input.dim(axis) + shift) - start;
    inside = inside.sliced(axis, start, count);
    kept = kept.sliced(axis, start - shift, count);
  }
  if (inside.elements() < output.elements()) emit.assign(output, value);
  emit.assign(inside, kept);
}

void unpad(Emitter& emit, const View& output, const View& padded, Dims before) {
  for (Index& amount : before) amount = -std::max(amount, -kMostBytes);
  pad_with(emit, output, padded, before, 0);
}

}  // namespace graphopt::kernels
