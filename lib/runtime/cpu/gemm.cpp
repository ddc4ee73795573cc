#include <algorithm>
#include <bit>
#include <cstdlib>

#include <cblas.h>
#include <dlfcn.h>

#include "ir/error.hpp"
#include "runtime/cpu/kernels.hpp"

namespace graphopt::runtime::cpu {
namespace {

using Sgemm = decltype(&cblas_sgemm);

Sgemm find_sgemm() {
  setenv("OPENBLAS_NUM_THREADS", "1", 1);  // its own threads would divide the work by their number
  void* library = dlopen("libopenblas.so.0", RTLD_NOW);
  void* function = library == nullptr ? nullptr : dlsym(library, "cblas_sgemm");
  if (function == nullptr) cannot_run("the CPU needs OpenBLAS (the package libopenblas0): {}", dlerror());
  return reinterpret_cast<Sgemm>(function);
}

Sgemm sgemm() {
  static const Sgemm kFunction = find_sgemm();
  return kFunction;
}

}  // namespace

void load_blas() { sgemm(); }

void multiply(const kernels::Gemm& gemm, float* c, const float* a, const float* b) {
  const auto order = [](const kernels::Gemm::Matrix& matrix) {
    return matrix.is_transposed ? CblasTrans : CblasNoTrans;
  };
  sgemm()(CblasColMajor, order(gemm.a), order(gemm.b), gemm.m, gemm.n, gemm.k, gemm.alpha, a, gemm.a.leading,
          b, gemm.b.leading, gemm.beta, c, gemm.c.leading);
}

// Each strip packs the whole of one operand again, so strips are kept wide.
void run(const kernels::Gemm& gemm, const std::vector<View>& views) {
  constexpr double kWorthSharing = 1e6;
  const bool by_rows = gemm.m > gemm.n;
  const Index length = by_rows ? gemm.m : gemm.n;
  const bool is_large = 1.0 * gemm.m * gemm.n * gemm.k > kWorthSharing && length >= 32;
  const Index strips = gemm.batch > 1 || !is_large
                           ? 1
                           : static_cast<Index>(std::bit_floor(
                                 static_cast<std::size_t>(std::clamp<Index>(length / 384, 2, 32))));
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
