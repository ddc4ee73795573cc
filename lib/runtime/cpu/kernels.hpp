#pragma once

// The CPU's loops around the kernel bodies. Work is divided by the sizes alone, never by the number of
// threads, so the bits of a result do not depend on that.

#include <algorithm>
#include <exception>

#include "kernels/bodies.hpp"

// Wider vectors change no result, as the build allows neither fused multiply-adds nor reordered sums.
#if defined(__x86_64__) && !defined(__clang__)
#define GRAPHOPT_VECTORIZED __attribute__((target_clones("arch=x86-64-v4", "avx2", "default"), flatten))
#else
#define GRAPHOPT_VECTORIZED
#endif

namespace graphopt::runtime::cpu {

using kernels::Index;
using kernels::View;

template <typename Work>
void for_each_task(Index count, const Work& work) {
  std::exception_ptr failure;  // one that left an OpenMP thread would end the process
#pragma omp parallel for schedule(dynamic) if (count > 1)
  for (Index task = 0; task < count; ++task) {
    try {
      work(task);
    } catch (const std::exception&) {
#pragma omp critical
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

/// Whether the process may map this much more, which `ulimit -v` can forbid.
bool has_address_space(std::size_t bytes);

/// What OpenBLAS maps for each thread that multiplies.
inline constexpr std::size_t kBlasBufferBytes = std::size_t{129} << 20;

inline Index divide_up(Index amount, Index part) { return (amount + part - 1) / part; }

void run(const kernels::Map& map, const std::vector<View>& views);
void run(const kernels::Gemm& gemm, const std::vector<View>& views);
void run(const kernels::Convolution& convolution, const std::vector<View>& views);

/// For each thread.
std::size_t workspace_for(const kernels::Convolution& convolution, const std::vector<View>& views);

// The same for a convolution that has a faster way.
bool is_depthwise(const kernels::Convolution& convolution, const std::vector<View>& views);
void run_depthwise(const kernels::Convolution& convolution, const std::vector<View>& views);
std::size_t workspace_for_depthwise(const kernels::Convolution& convolution, const std::vector<View>& views);

/// Loads OpenBLAS, which a run that needs no products then does not wait for. Throws if it is not installed,
/// or if there is no room for the buffers of this many threads.
void load_blas(int threads);

/// One product of `gemm` on this thread.
void multiply(const kernels::Gemm& gemm, float* c, const float* a, const float* b);

inline float* floats_of(const View& view) { return static_cast<float*>(view.data) + view.offset; }

/// Of a contiguous NCHW tensor.
inline float* plane_of(const View& view, Index image, Index channel) {
  return floats_of(view) + (image * view.dims[1] + channel) * view.dims[2] * view.dims[3];
}

/// The range of i, up to `count`, for which `shift` + `step` i is within an axis of that size.
inline std::pair<Index, Index> positions_inside(Index shift, Index step, Index size, Index count) {
  const Index begin = std::min(count, divide_up(std::max<Index>(-shift, 0), step));
  return {begin, std::clamp(divide_up(std::max<Index>(size - shift, 0), step), begin, count)};
}

}  // namespace graphopt::runtime::cpu
