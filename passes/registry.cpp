#include "pipeline/pass.hpp"

namespace graphopt {

Pass recompute_pass();
Pass auto_recompute_pass();
Pass apply_checkpoints_pass();
Pass offload_pass();
Pass fit_pass();
Pass dgc_pass();
Pass seed_dropout_pass();
Pass backward_pass();
Pass optimizer_pass();
Pass split_pass();
Pass simplify_pass();
Pass cse_pass();
Pass dce_pass();
Pass remove_asserts_pass();

const std::vector<Pass>& all_passes() {
  static const std::vector<Pass> kPasses{
      recompute_pass(),      auto_recompute_pass(),    offload_pass(),  fit_pass(),         dgc_pass(),
      backward_pass(),       optimizer_pass(),         split_pass(),    cse_pass(),         dce_pass(),
      remove_asserts_pass(), apply_checkpoints_pass(), simplify_pass(), seed_dropout_pass()};
  return kPasses;
}

}  // namespace graphopt
