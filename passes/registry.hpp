#pragma once

#include "pipeline/pass.hpp"

namespace graphopt {

Pass recompute_pass();
Pass auto_recompute_pass();
Pass apply_checkpoints_pass();
Pass offload_pass();
Pass fit_pass();
Pass tile_pass();
Pass dgc_pass();
Pass seed_dropout_pass();
Pass loss_pass();
Pass backward_pass();
Pass optimizer_pass();
Pass split_pass();
Pass simplify_pass();
Pass cse_pass();
Pass dce_pass();
Pass remove_asserts_pass();

}  // namespace graphopt
