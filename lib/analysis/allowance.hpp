#pragma once

// What a step takes from a real card beyond its peak and what is resident.

#include "analysis/memory.hpp"

namespace graphopt {

struct Allowance {
  std::int64_t context = 0;    ///< The driver, the CUDA context, and libraries' kernels and workspaces.
  std::int64_t scratch = 0;    ///< What kernels allocate for themselves.
  std::int64_t allocator = 0;  ///< What the caching allocator holds but cannot hand out.

  [[nodiscard]] std::int64_t total() const { return context + scratch + allocator; }
};

/// For a card of `card_bytes`. `memory` is that of `program`.
Allowance estimate_allowance(const Program& program, const Memory& memory, std::int64_t card_bytes);

/// What PyTorch's caching allocator takes from the driver for the inputs and a few steps.
std::int64_t simulate_reserved_bytes(const Program& program);

}  // namespace graphopt
