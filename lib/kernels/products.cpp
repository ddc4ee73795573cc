// Matrix products, convolutions and pooling.

#include <algorithm>
#include <limits>
#include <optional>

#include <fmt/ranges.h>

#include "kernels/layers.hpp"

namespace graphopt::kernels {
namespace {

int to_int(Index size) {
  if (size > std::numeric_limits<int>::max()) fail("a size of {} is too large for BLAS", size);
  return static_cast<int>(size);
}

/// How a column-major BLAS would take a [batch, rows, columns] view, if it can.
std::optional<Gemm::Matrix> as_matrix(const View& view) {
  if (!view || view.element != Element::F32) return std::nullopt;
  for (const int inner : {1, 2}) {
    const int outer = 3 - inner;
    const Index least = std::max<Index>(view.dims[inner], 1);
    const Index leading = view.dims[outer] == 1 ? least : view.strides[outer];
    if ((view.dims[inner] == 1 || view.strides[inner] == 1) && leading >= least)
      return Gemm::Matrix{inner == 2, to_int(leading), view.strides[0]};
  }
  return std::nullopt;
}

void require_reduced_precision(const View& view) {
  require(is_float(view.element) && view.element != Element::F64, name_of(view.element));
}

void require_window(const Window& window) {
  constexpr Index kMost = 1 << 24;
  if (std::min({window.size, window.stride, window.dilation}) < 1 || window.padding < 0 ||
      std::max({window.size, window.stride, window.dilation, window.padding}) > kMost)
    fail("a size, stride, dilation or padding is out of range");
}

}  // namespace

void matmul(Emitter& emit, const View& output, const View& a, const View& b, double alpha, double beta) {
  require(is_float(output.element), name_of(output.element));
  const Index m = output.dim(-2);
  const Index n = output.dim(-1);
  const Index k = a.dim(-1);
  if (a.dim(-2) != m || b.dim(-2) != k || b.dim(-1) != n)
    fail("{} times {} is not {}", a.shape(), b.shape(), output.shape());
  if (output.elements() == 0) return;
  if (k == 0) return emit.assign(output, beta == 0 ? Formula(0) : output * beta);
  if (output.element == Element::F64) {  // a plain sum: slow, but enough for a reference
    const View sums = emit.scratch(output.shape(), Element::F64);
    emit.sum({{sums.unsqueezed(-2), a.unsqueezed(-1) * b.unsqueezed(-3)}}, alpha);
    return emit.assign(output, beta == 0 ? Formula(sums) : sums + output * beta);
  }
  const Dims leading(output.dims, output.dims + output.rank - 2);
  const Index batch = product(leading);
  const auto operand = [&](const View& view, Index rows, Index columns) {
    Dims shape = leading;
    shape.insert(shape.end(), {rows, columns});
    const View whole = view.broadcast(shape);
    const View stacked = whole.reshaped({batch, rows, columns});
    return as_matrix(stacked) ? stacked
                              : emit.contiguous(whole, Element::F32).reshaped({batch, rows, columns});
  };
  View c = output.reshaped({batch, m, n});
  const bool is_staged = !as_matrix(c);
  if (is_staged) c = beta == 0 ? emit.scratch({batch, m, n}) : operand(output, m, n);
  std::vector<View> views{c, operand(a, m, k), operand(b, k, n)};
  // BLAS writes columns, so a result in rows is computed as its transpose.
  if (as_matrix(c)->is_transposed) views = {c.transposed(), views[2].transposed(), views[1].transposed()};
  emit.emit({Gemm{to_int(views[0].dims[1]), to_int(views[0].dims[2]), to_int(k), to_int(batch),
                  *as_matrix(views[0]), *as_matrix(views[1]), *as_matrix(views[2]), static_cast<float>(alpha),
                  static_cast<float>(beta)},
             views});
  if (is_staged) emit.assign(output, c.reshaped(output.shape()));
}

void convolve(Emitter& emit, Convolution convolution, const View& image, const View& filter,
              const View& features) {
  if (image.rank != 4 || filter.rank != 4 || features.rank != 4)
    cannot_run("it has a kernel only for two dimensions");
  convolution.rows.size = filter.dims[2];
  convolution.columns.size = filter.dims[3];
  const auto positions = [](const Window& window, Index size) {
    require_window(window);
    const Index room = size + 2 * window.padding - window.dilation * (window.size - 1) - 1;
    return room < 0 ? 0 : room / window.stride + 1;
  };
  const Index groups = convolution.groups;
  const Dims expected{image.dims[0], filter.dims[0], positions(convolution.rows, image.dims[2]),
                      positions(convolution.columns, image.dims[3])};
  if (groups < 1 || filter.dims[0] % groups != 0 || image.dims[1] % groups != 0 ||
      image.dims[1] / groups != filter.dims[1] || features.shape() != expected || features.elements() == 0 ||
      image.elements() == 0)
    fail("an image of {} and a filter of {} do not give {}", image.shape(), filter.shape(), features.shape());

  const std::array given{image, filter, features};
  const auto found = static_cast<std::size_t>(convolution.finds);
  std::vector<View> views;
  for (const View& view : given) {
    require_reduced_precision(view);
    to_int(view.elements());
    const bool needs_room = views.size() == found && !(view.is_contiguous() && view.element == Element::F32);
    views.push_back(needs_room ? emit.scratch(view.shape()) : emit.contiguous(view, Element::F32));
  }
  emit.emit({convolution, views});
  emit.assign(given.at(found), views[found]);
}

void pool(Emitter& emit, const Pool& pool, const View& pooled, const View& image, const View& positions) {
  require_reduced_precision(image);
  require_window(pool.rows);
  require_window(pool.columns);
  if (image.rank != 4 || pooled.rank != 4 || image.dims[0] != pooled.dims[0] ||
      image.dims[1] != pooled.dims[1] || (positions && positions.shape() != pooled.shape()))
    fail("pooling {} does not give {}", image.shape(), pooled.shape());
  to_int(std::max({image.dims[2], image.dims[3], pooled.dims[2], pooled.dims[3]}));
  std::vector<View> views{pooled, image};
  if (pool.kind == Pool::Kind::Maximum)
    views.push_back(positions ? positions : emit.scratch(pooled.shape(), Element::I32));
  if (pool.kind == Pool::Kind::AverageGradient) emit.assign(image, 0);
  emit.emit({pool, views});
}

void max_pool_gradient(Emitter& emit, const View& image_gradient, const View& gradient,
                       const View& positions) {
  const auto planes = [](const View& view) {
    return Dims{view.dim(0), view.dim(1), view.dim(2) * view.dim(3)};
  };
  View target = image_gradient;
  if (!target.is_contiguous()) target = emit.scratch(target.shape(), target.element);
  emit.assign(target, 0);
  emit.scatter(target.reshaped(planes(target)), 2, emit.reshape(positions, planes(positions)),
               emit.reshape(gradient, planes(gradient)), true);
  emit.assign(image_gradient, target);
}

}  // namespace graphopt::kernels
