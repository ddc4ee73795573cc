#pragma once

// What a made-up input must be like for the ops that read it: an index in range, a positive number under a
// root, a mask that hides nothing.

#include <optional>

#include "kernels/kernel.hpp"

namespace graphopt::kernels {

struct Buffer;

struct Suggestion {
  struct Range {
    double low = 0;
    double high = 0;
  };
  std::optional<Range> range;
  bool is_factor = false;  ///< It multiplies a larger tensor, which a value near 0 would wipe out.
  Index limit = 0;         ///< If not 0, these whole numbers index something of this size.

  /// The inputs whose range decides this buffer's: all that its whole numbers come from, or those that its
  /// reals take their sign from.
  std::vector<BufferId> sources;
};

inline constexpr Suggestion::Range kNearOne{0.9, 1.1};
inline constexpr Suggestion::Range kProbability{0.1, 0.9};

/// Notes the sources of what `kernel` writes, and suggests ranges for the inputs that it is particular about.
void follow_inputs(const Kernel& kernel, std::vector<Buffer>& buffers);

}  // namespace graphopt::kernels
