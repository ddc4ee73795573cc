#pragma once

// Deep Gradient Compression (Lin et al., ICLR 2018), written out in ordinary ops.

#include <optional>
#include <vector>

#include "frameworks/arithmetic.hpp"

namespace graphopt {

inline constexpr std::string_view kDgcCounter = "graphopt.dgc.step";

struct DgcSettings {
  std::int64_t rampup_begin_step = 0;
  std::int64_t rampup_step = 1;
  std::vector<double> sparsity;
  std::optional<double> clip_norm;
};

/// How many of `elements` entries are sent: at least one, and exact for sparsities of up to nine decimals.
std::int64_t entries_sent(std::int64_t elements, double sparsity);

/// The step at which each sparsity takes over.
std::vector<std::int64_t> stage_starts(const DgcSettings& settings);

struct DgcTarget {
  OpId op = kNone;
  OptimizerStep step;
};

/// Compresses the gradients of `targets`, which are in program order. The result is prepared.
Program compress_gradients(const Program& program, const std::vector<DgcTarget>& targets,
                           const DgcSettings& settings);

}  // namespace graphopt
