#pragma once

#include <cstdint>
#include <vector>

#include "ir/type.hpp"

#ifdef __CUDACC__
#define GRAPHOPT_PORTABLE __host__ __device__ inline
#else
#define GRAPHOPT_PORTABLE inline
#endif

namespace graphopt::kernels {

using Index = std::int64_t;
using Dims = std::vector<Index>;
using BufferId = std::uint32_t;
inline constexpr int kMostRank = 8;

/// Elements of a buffer, by strides. It is plain data, so that it can be passed to a GPU.
struct View {
  BufferId buffer = kNone;  ///< kNone for an absent tensor.
  Element element = Element::F32;
  int rank = 0;
  Index offset = 0;
  Index dims[kMostRank] = {};     // NOLINT(modernize-avoid-c-arrays): std::array is not for device code
  Index strides[kMostRank] = {};  // NOLINT(modernize-avoid-c-arrays)
  void* data = nullptr;           ///< The buffer's start, once memory has been laid out.

  explicit operator bool() const { return buffer != kNone; }

  [[nodiscard]] GRAPHOPT_PORTABLE Index elements() const {
    Index count = 1;
    for (int axis = 0; axis < rank; ++axis) count *= dims[axis];
    return count;
  }

  /// Where the element is that comes `position`-th in row-major order.
  [[nodiscard]] GRAPHOPT_PORTABLE Index locate(Index position) const {
    Index at = offset;
    for (int axis = rank - 1; axis > 0; --axis) {
      at += position % dims[axis] * strides[axis];
      position /= dims[axis];
    }
    return rank > 0 ? at + position * strides[0] : at;
  }

  // The rest is for the host. Each throws an Error if its arguments do not fit; axes may count from the end.
  [[nodiscard]] Dims shape() const { return {dims, dims + rank}; }
  [[nodiscard]] int axis(Index number) const;
  [[nodiscard]] Index dim(Index number) const { return dims[axis(number)]; }
  [[nodiscard]] bool is_contiguous() const;

  /// One more than the last offset that it reaches; 0 if it is empty.
  [[nodiscard]] Index extent() const { return elements() == 0 ? 0 : locate(elements() - 1) + 1; }

  [[nodiscard]] View permuted(const Dims& order) const;
  [[nodiscard]] View transposed(Index first = -2, Index second = -1) const;
  [[nodiscard]] View sliced(Index number, Index start, Index count, Index step = 1) const;
  [[nodiscard]] View between(Index number, Index start, Index end, Index step = 1) const;  ///< As in Python.
  [[nodiscard]] View selected(Index number, Index position) const;  ///< It may count from the end.
  [[nodiscard]] View unsqueezed(Index number) const;
  [[nodiscard]] View moved(Index from, Index to) const;  ///< One axis, with the others kept in order.
  [[nodiscard]] View diagonal(Index shift, Index first, Index second) const;  ///< It is the last axis.
  [[nodiscard]] View windows(Index number, Index size, Index step) const;  ///< Each is along the last axis.
  [[nodiscard]] View at_least_vector() const { return rank == 0 && buffer != kNone ? unsqueezed(0) : *this; }
  [[nodiscard]] View broadcast(const Dims& to) const;

  /// Absent if the strides do not allow it.
  [[nodiscard]] View reshaped(const Dims& to) const;
};

/// Dense, with the axes in `order` from the outermost in; row-major if that is empty.
View dense_view(BufferId buffer, Element element, const Dims& dims, const Dims& order = {});

/// Whether they are the same elements in the same order.
bool is_same(const View& a, const View& b);

Dims broadcast_dims(const Dims& first, const Dims& second);
Index product(const Dims& dims);

}  // namespace graphopt::kernels
