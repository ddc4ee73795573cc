#include "passes/pass.hpp"

namespace graphopt {

const std::vector<Pass>& all_passes() {
  static const std::vector<Pass> kPasses{recompute_pass(), auto_recompute_pass(), offload_pass(), fit_pass(),
                                         dgc_pass(),       seed_dropout_pass(),   simplify_pass()};
  return kPasses;
}

}  // namespace graphopt
