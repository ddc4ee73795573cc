#include "kernels/view.hpp"

#include <algorithm>

#include <fmt/ranges.h>

#include "support/error.hpp"

namespace graphopt::kernels {
namespace {

View with_dims(View view, const Dims& dims) {
  if (dims.size() > kMostRank) fail("a tensor has more than {} axes", kMostRank);
  if (std::ranges::any_of(dims, [](Index dim) { return dim < 0; }))
    fail("the shape {} is not known, or is negative", dims);
  product(dims);
  view.rank = static_cast<int>(dims.size());
  std::ranges::copy(dims, view.dims);
  std::ranges::fill(view.strides, 0);
  return view;
}

void require_permutation(const View& view, const Dims& order) {
  unsigned seen = 0;
  for (const Index number : order) seen |= 1U << view.axis(number);
  if (std::ssize(order) != view.rank || seen + 1 != 1U << view.rank)
    fail("{} is no order of {} axes", order, view.rank);
}

}  // namespace

Index product(const Dims& dims) {
  Index count = 1;
  Index bound = 1;  // which also limits the strides of an empty tensor
  for (const Index dim : dims) {
    if (__builtin_mul_overflow(bound, std::max<Index>(dim, 1), &bound) || bound > kMostBytes)
      fail("the shape {} is too large", dims);
    count *= dim;
  }
  return count;
}

int View::axis(Index number) const {
  if (number < -rank || number >= rank) fail("a tensor of shape {} has no axis {}", shape(), number);
  return static_cast<int>(number < 0 ? number + rank : number);
}

bool View::is_contiguous() const {
  Index stride = 1;
  for (int i = rank - 1; i >= 0; stride *= dims[i--]) {
    if (dims[i] != 1 && strides[i] != stride) return elements() == 0;
  }
  return true;
}

View View::permuted(const Dims& order) const {
  require_permutation(*this, order);
  View result = *this;
  for (std::size_t i = 0; i < order.size(); ++i) {
    result.dims[i] = dims[axis(order[i])];
    result.strides[i] = strides[axis(order[i])];
  }
  return result;
}

View View::transposed(Index first, Index second) const {
  View result = *this;
  std::swap(result.dims[axis(first)], result.dims[axis(second)]);
  std::swap(result.strides[axis(first)], result.strides[axis(second)]);
  return result;
}

View View::sliced(Index number, Index start, Index count, Index step) const {
  const int at = axis(number);
  const bool fits = start >= 0 && count >= 0 && step > 0 && start <= dims[at] &&
                    (count == 0 || (start < dims[at] && count - 1 <= (dims[at] - 1 - start) / step));
  if (!fits)
    fail("{} elements from {} in steps of {} are not within axis {} of {}", count, start, step, at, shape());
  View result = *this;
  result.offset += start * strides[at];
  result.dims[at] = count;
  if (count > 1) result.strides[at] *= step;
  return result;
}

View View::between(Index number, Index start, Index end, Index step) const {
  const Index size = dim(number);
  for (Index* bound : {&start, &end})
    *bound = std::clamp<Index>(*bound < 0 ? *bound + size : *bound, 0, size);
  step = std::clamp<Index>(step, 0, size + 1);
  return sliced(number, start, step == 0 ? 0 : (std::max(start, end) - start + step - 1) / step, step);
}

View View::selected(Index number, Index position) const {
  View result = sliced(number, position < 0 ? position + dim(number) : position, 1);
  for (int i = axis(number); i + 1 < rank; ++i) {
    result.dims[i] = dims[i + 1];
    result.strides[i] = strides[i + 1];
  }
  --result.rank;
  return result;
}

View View::unsqueezed(Index number) const {
  Dims longer = shape();
  longer.push_back(1);
  longer.insert(longer.begin() + with_dims(*this, longer).axis(number), 1);
  longer.pop_back();
  return reshaped(longer);
}

View View::moved(Index from, Index to) const {
  Dims order;
  for (int i = 0; i < rank; ++i) {
    if (i != axis(from)) order.push_back(i);
  }
  order.insert(order.begin() + axis(to), axis(from));
  return permuted(order);
}

View View::diagonal(Index shift, Index first, Index second) const {
  if (axis(first) == axis(second)) fail("a diagonal needs two different axes");
  shift = std::clamp(shift, -dim(first), dim(second));
  const Index length =
      std::min(dim(first) + std::min<Index>(shift, 0), dim(second) - std::max<Index>(shift, 0));
  View result =
      sliced(first, std::max<Index>(-shift, 0), length).sliced(second, std::max<Index>(shift, 0), length);
  result =
      result.moved(std::max(axis(first), axis(second)), -1).moved(std::min(axis(first), axis(second)), -1);
  --result.rank;
  result.strides[result.rank - 1] += result.strides[result.rank];
  return result;
}

View View::windows(Index number, Index size, Index step) const {
  if (size < 0 || size > dim(number) || step < 1)
    fail("axis {} of {} has no windows of {} in steps of {}", number, shape(), size, step);
  View result = sliced(number, 0, (dim(number) - size) / step + 1, step).unsqueezed(-1);
  result.dims[rank] = size;
  result.strides[rank] = strides[axis(number)];
  product(result.shape());
  return result;
}

View View::broadcast(const Dims& to) const {
  View result = with_dims(*this, to);
  for (int i = 0; i < rank; ++i) {
    const int at = i + result.rank - rank;
    if (dims[i] == 1) continue;
    if (at < 0 || dims[i] != result.dims[at]) fail("the shape {} does not broadcast to {}", shape(), to);
    result.strides[at] = strides[i];
  }
  return result;
}

View View::reshaped(const Dims& to) const {
  View result = with_dims(*this, to);
  if (result.elements() != elements()) fail("the shape {} cannot become {}", shape(), to);
  if (elements() == 0) return result;
  // As NumPy's reshape without a copy: each new axis must cover old axes that are contiguous with each other.
  int old = rank;
  Index left = 1;
  Index stride = 1;
  for (int i = result.rank - 1; i >= 0; --i) {
    while (left % result.dims[i] != 0) {
      if (dims[--old] == 1) continue;
      if (left == 1) stride = strides[old];
      if (strides[old] != stride * left) return {};
      left *= dims[old];
    }
    result.strides[i] = stride;
    stride *= result.dims[i];
    left /= result.dims[i];
  }
  return result;
}

View dense_view(BufferId buffer, Element element, const Dims& dims, const Dims& order) {
  View view = with_dims({buffer, element}, dims);
  if (!order.empty()) require_permutation(view, order);
  Index stride = 1;
  for (int i = view.rank - 1; i >= 0; --i) {
    const int at = order.empty() ? i : view.axis(order[static_cast<std::size_t>(i)]);
    view.strides[at] = stride;
    stride *= std::max<Index>(view.dims[at], 1);
  }
  return view;
}

bool is_same(const View& a, const View& b) {
  if (a.buffer != b.buffer || a.element != b.element || a.offset != b.offset || a.shape() != b.shape())
    return false;
  for (int i = 0; i < a.rank; ++i) {
    if (a.dims[i] > 1 && a.strides[i] != b.strides[i]) return false;
  }
  return true;
}

Dims broadcast_dims(const Dims& first, const Dims& second) {
  Dims result = first.size() > second.size() ? first : second;
  const Dims& shorter = first.size() > second.size() ? second : first;
  for (std::size_t i = 0; i < shorter.size(); ++i) {
    Index& dim = result[i + result.size() - shorter.size()];
    if (dim != 1 && shorter[i] != 1 && dim != shorter[i])
      fail("the shapes {} and {} do not broadcast", first, second);
    if (dim == 1) dim = shorter[i];
  }
  return result;
}

}  // namespace graphopt::kernels
