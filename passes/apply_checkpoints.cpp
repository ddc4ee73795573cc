#include "passes/remat_options.hpp"

namespace graphopt {

Pass apply_checkpoints_pass() {
  return {"apply-checkpoints",
          "Recompute exactly what the model's own torch.utils.checkpoint calls do. The PyTorch bridge runs "
          "it first.",
          Claim::SameResults,
          {fences_option()},
          [](const Program& program, const Options& options, const PassSettings& settings) {
            return apply_checkpoints(program, read_remat_options(options), settings);
          }};
}

}  // namespace graphopt
