#pragma once

// The pass `dgc`, with typed options. docs/dgc.md describes it.

#include "rewrite/pass_result.hpp"

namespace graphopt {

struct DgcOptions {
  std::optional<std::int64_t> ranks;
  std::vector<double> sparsities;
  std::int64_t ramp_begin = 0;
  std::int64_t ramp_steps = 1;
  std::int64_t min_elements = 0;
  std::optional<double> clip_norm;
  std::optional<std::int64_t> bucket_bytes;
};

PassResult run_dgc(const Program& input, const DgcOptions& options, const Device& device);

}  // namespace graphopt
