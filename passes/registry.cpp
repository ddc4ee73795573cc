#include "passes/registry.hpp"

namespace graphopt {

const std::vector<Pass>& all_passes() {
  static const std::vector<Pass> kPasses{
      recompute_pass(), auto_recompute_pass(), offload_pass(),           fit_pass(),      dgc_pass(),
      loss_pass(),      backward_pass(),       optimizer_pass(),         split_pass(),    cse_pass(),
      dce_pass(),       remove_asserts_pass(), apply_checkpoints_pass(), simplify_pass(), seed_dropout_pass(),
      tile_pass()};
  return kPasses;
}

}  // namespace graphopt
