#include "kernels/reductions.hpp"

#include <limits>

#include "kernels/functions.hpp"
#include "kernels/indexing.hpp"

namespace graphopt::kernels {
namespace {

double terms_of_each(const View& like, const Dims& axes) {
  return static_cast<double>(like.elements()) / static_cast<double>(product(reduced_shape(like, axes)));
}

}  // namespace

Dims reduced_shape(const View& view, const Dims& axes) {
  Dims shape = axes.empty() ? Dims(static_cast<std::size_t>(view.rank), 1) : view.shape();
  for (std::size_t i = 0; view.rank > 0 && i < axes.size(); ++i)
    shape[static_cast<std::size_t>(view.axis(axes[i]))] = 1;
  return shape;
}

View as_terms_of(Emitter& emit, const View& view, Element result) {
  const bool is_exact = view.element == result || (is_float(result) && bytes_of(result) >= 4) ||
                        (result == Element::I64 && !is_float(view.element));
  return is_exact ? view : emit.contiguous(view, result);
}

void reduce_over(Emitter& emit, const View& output, F terms, const View& like, const Dims& axes,
                 Reduction reduction) {
  emit.reduce({{with_axes(output, like, axes), terms}}, reduction);
}

void sum_over(Emitter& emit, const View& output, F terms, const View& like, const Dims& axes,
              bool takes_mean) {
  emit.sum({{with_axes(output, like, axes), terms}}, takes_mean ? 1 / terms_of_each(like, axes) : 1);
}

View variance(Emitter& emit, const View& output, const View& input, const Dims& axes, double correction) {
  const double count = terms_of_each(input, axes);
  const View mean = emit.summed(input, reduced_shape(input, axes), Element::F64, 1 / count);
  emit.sum({{with_axes(output, input, axes), power(input - mean, 2)}}, 1 / std::max(count - correction, 0.0));
  return mean;
}

void p_norm(Emitter& emit, const View& output, F terms, const View& like, const Dims& axes, double order) {
  if (std::isinf(order))
    return reduce_over(emit, output, magnitude(terms), like, axes,
                       order > 0 ? Reduction::Maximum : Reduction::Minimum);
  if (order == 0) return sum_over(emit, output, is_true(terms), like, axes, false);
  const View total = emit.scratch(output.shape(), precision_for(output.element));
  sum_over(emit, total, power(order == 2 ? terms : magnitude(terms), order), like, axes, false);
  emit.assign(output, power(total, 1 / order));
}

void find_extreme(Emitter& emit, const View& values, const View& positions, const View& input, Index axis,
                  Reduction reduction) {
  const View rows = input.at_least_vector();
  const View best =
      values ? with_axes(values, rows, {axis}) : emit.scratch(reduced_shape(rows, {axis}), rows.element);
  emit.reduce({{best, rows}}, reduction);
  const Formula place = choose(equal(rows, best) + is_nan(rows), along(emit.iota(rows.dim(axis)), rows, axis),
                               static_cast<double>(rows.dim(axis)));
  reduce_over(emit, positions, place, rows, {axis}, Reduction::Minimum);
}

View row_offsets(Emitter& emit, const View& input, const Dims& axes) {
  const View largest = emit.scratch(reduced_shape(input, axes), precision_for(input.element));
  emit.reduce({{largest, input}}, Reduction::Maximum);
  emit.assign(largest, choose(is_infinite(largest), 0, largest));
  return largest;
}

LogSumExp log_sum_exp(Emitter& emit, const View& input, const Dims& axes) {
  const View largest = row_offsets(emit, input, axes);
  const View total = emit.summed(exp_of(input - largest), largest.shape(), largest.element);
  emit.assign(total, log_of(total));
  return {largest, total};
}

void scan(Emitter& emit, const View& output, const View& input, Index axis, Reduction reduction) {
  const View rows = output.at_least_vector();
  emit.emit(
      {Scan{reduction}, {rows.transposed(axis, -1), input.broadcast(rows.shape()).transposed(axis, -1)}});
}

void sort(Emitter& emit, const View& values, const View& positions, const View& input, Index axis,
          bool descends) {
  const View rows = input.at_least_vector().moved(axis, -1);
  const View order = emit.scratch(rows.shape(), Element::I64);
  emit.emit({Sort{descends}, {order, rows}});
  const View first = order.sliced(-1, 0, positions.at_least_vector().dim(axis));
  emit.assign(positions.at_least_vector().moved(axis, -1), first);
  if (values) take_along(emit, values.at_least_vector().moved(axis, -1), rows, -1, first);
}

void top_k(Emitter& emit, const View& values, const View& positions, const View& vector, const View& count) {
  require(vector.rank == 1 && vector.element != Element::F64 && is_float(vector.element),
          "a computed count, except of a vector of float32 or less");
  if (positions.rank != 1 || positions.element != Element::I64 || positions.dims[0] > vector.dims[0] ||
      vector.dims[0] > std::numeric_limits<int>::max() || count.elements() != 1)
    fail("the op's result does not fit its operands");
  if (positions.elements() == 0) return;
  emit.emit({TopK{}, {positions, emit.contiguous(vector, Element::F32), count}});
  take(emit, values, vector, 0, positions);
}

}  // namespace graphopt::kernels
