#pragma once

// What a step takes from a real GPU beyond its peak and what is resident.

#include "analysis/memory.hpp"

namespace graphopt {

struct Allowance {
  std::int64_t context = 0;    ///< The driver, the CUDA context, and libraries' kernels and workspaces.
  std::int64_t scratch = 0;    ///< What kernels allocate for themselves.
  std::int64_t allocator = 0;  ///< What the caching allocator holds but cannot hand out.

  [[nodiscard]] std::int64_t total() const { return context + scratch + allocator; }

  /// The context and the scratch are capped at a share of a GPU, so that a small one still has room for the
  /// step.
  [[nodiscard]] Allowance capped_for(std::int64_t gpu_bytes) const;
};

/// For a large GPU. `memory` is that of `program`.
Allowance estimate_allowance(const Program& program, const Memory& memory);

/// What PyTorch's caching allocator takes from the driver for the inputs and a few steps.
std::int64_t simulate_reserved_bytes(const Program& program);

}  // namespace graphopt
