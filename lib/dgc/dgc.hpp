#pragma once

// Deep Gradient Compression (Lin et al., ICLR 2018), written out in ordinary ops.

#include <optional>
#include <vector>

#include "analysis/traffic.hpp"
#include "frameworks/optimizers.hpp"
#include "frameworks/tensor_builder.hpp"

namespace graphopt {

/// A part of the ramp.
struct DgcStage {
  std::int64_t first_step = 0;
  double sparsity = 0;   ///< 0 for ordinary dense steps.
  bool gathers = false;  ///< Otherwise its entries travel by a dense all-reduce.
};

struct DgcSettings {
  std::vector<DgcStage> stages;
  std::optional<double> clip_norm;
  RankGroup group;
  std::int64_t bucket_bytes = 0;
};

/// How many of `elements` entries are sent: at least one, and exact for sparsities of up to nine decimals.
std::int64_t entries_sent(std::int64_t elements, double sparsity);

struct DgcTarget {
  OpId op = kNone;
  OptimizerStep step;
  bool is_compressed = true;  ///< Otherwise its gradient is only averaged.
};

/// Rewrites the updates of `targets`, which are in program order and whose gradients are the rank's own. The
/// result is prepared.
Program compress_gradients(const Program& program, const std::vector<DgcTarget>& targets,
                           const DgcSettings& settings);

/// Replaces each averaging all-reduce by what it would give if all `ranks` held this rank's values. Each
/// gradient is then the rank's own, and their mean is what the optimizer got before. The result is prepared.
Program localize_gradients(const Program& program, const GradientExchange& exchange, std::int64_t ranks);

}  // namespace graphopt
