#pragma once

// The sizes that `fit` aims for in turn, by its options `prefer`, `margins` and `outgrown`.

#include "fit/gpu_loads.hpp"

namespace graphopt {

struct Aim {
  Sizes sizes;
  bool is_searched = true;                 ///< Otherwise it is met only by the program as it is.
  std::optional<std::int64_t> late_limit;  ///< For `peak_with_late_frees`, if a plan can keep to it.
};

/// The last one is `limit` itself.
std::vector<Aim> list_aims(const Program& program, const Sizes& limit, const FitOptions& options);

}  // namespace graphopt
