#include <algorithm>
#include <bit>
#include <cstdlib>

#include <cblas.h>
#include <dlfcn.h>

#include "runtime/cpu/kernels.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace graphopt::runtime::cpu {
namespace {

void require_room(std::size_t bytes) {
  if (!has_address_space(bytes))
    cannot_run("this process's limit (ulimit -v) leaves too little memory: matrix products need {} more",
               format_bytes(static_cast<std::int64_t>(bytes)));
}

/// The first call loads OpenBLAS.
void* find_in_blas(const char* name) {
  static void* library = nullptr;
  if (library == nullptr) {
    require_room(kBlasBufferBytes);
    setenv("OPENBLAS_NUM_THREADS", "1", 1);  // its own threads would divide the work by their number
    library = dlopen("libopenblas.so.0", RTLD_NOW);
  }
  void* function = library == nullptr ? nullptr : dlsym(library, name);
  if (function == nullptr) cannot_run("the CPU needs OpenBLAS (the package libopenblas0): {}", dlerror());
  return function;
}

}  // namespace

// OpenBLAS maps a buffer when a product needs one, and retries for ever if that fails. It reuses freed
// buffers, so they are all taken once here, where a shortage can be reported.
void load_blas(int threads) {
  static int reserved = 0;
  if (threads <= reserved) return;
  const auto allocate = reinterpret_cast<void* (*)(int)>(find_in_blas("blas_memory_alloc"));
  const auto release = reinterpret_cast<void (*)(void*)>(find_in_blas("blas_memory_free"));
  require_room(static_cast<std::size_t>(threads - reserved) * kBlasBufferBytes);
  std::vector<void*> buffers(static_cast<std::size_t>(threads));
  for (void*& buffer : buffers) buffer = allocate(0);
  for (void* buffer : buffers) release(buffer);
  reserved = threads;
}

void multiply(const kernels::Gemm& gemm, float* c, const float* a, const float* b) {
  const auto order = [](const kernels::Gemm::Matrix& matrix) {
    return matrix.is_transposed ? CblasTrans : CblasNoTrans;
  };
  static const auto kSgemm = reinterpret_cast<decltype(&cblas_sgemm)>(find_in_blas("cblas_sgemm"));
  kSgemm(CblasColMajor, order(gemm.a), order(gemm.b), gemm.m, gemm.n, gemm.k, gemm.alpha, a, gemm.a.leading,
         b, gemm.b.leading, gemm.beta, c, gemm.c.leading);
}

// Each strip packs the whole of one operand again, so strips are kept wide.
void run(const kernels::Gemm& gemm, const std::vector<View>& views) {
  constexpr double kParallelThreshold = 1e6;
  const bool by_rows = gemm.m > gemm.n;
  const Index length = by_rows ? gemm.m : gemm.n;
  const bool is_large = 1.0 * gemm.m * gemm.n * gemm.k > kParallelThreshold && length >= 32;
  const auto most_strips = static_cast<std::size_t>(std::clamp<Index>(length / 384, 2, 32));
  const Index strips = gemm.batch > 1 || !is_large ? 1 : static_cast<Index>(std::bit_floor(most_strips));
  const Index width = divide_up(divide_up(length, strips), 16) * 16;
  for_each_task(gemm.batch * strips, [&](Index task) {
    const Index item = task / strips;
    const Index start = task % strips * width;
    if (start >= length) return;
    kernels::Gemm part = gemm;
    (by_rows ? part.m : part.n) = static_cast<int>(std::min(width, length - start));
    const auto corner = [&](const View& view, Index row, Index column) {
      return floats_of(view) + item * view.strides[0] + row * view.strides[1] + column * view.strides[2];
    };
    const Index row = by_rows ? start : 0;
    const Index column = by_rows ? 0 : start;
    multiply(part, corner(views[0], row, column), corner(views[1], row, 0), corner(views[2], 0, column));
  });
}

}  // namespace graphopt::runtime::cpu
