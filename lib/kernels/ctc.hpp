#pragma once

// Connectionist temporal classification (Graves et al., 2006), by the forward-backward algorithm.

#include "kernels/emitter.hpp"

namespace graphopt::kernels {

struct CtcTargets {
  View labels;        ///< [batch, longest], padded with anything.
  View frame_counts;  ///< [batch], as is the next.
  View label_lengths;
  Index blank = 0;
};

/// `scores` are [frames, batch, classes], before the softmax, and `gradient` is of each sample's own loss. A
/// label that does not fit in its frames has a loss and a gradient of 0.
void ctc_loss(Emitter& emit, const View& losses, const View& gradient, const View& scores,
              const CtcTargets& targets);

}  // namespace graphopt::kernels
