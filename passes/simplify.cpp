// The passes that only remove ops.

#include "passes/registry.hpp"
#include "rewrite/simplify_driver.hpp"

namespace graphopt {
namespace {

template <PassResult (*Run)(const Program&)>
PassResult without_options(const Program& program, const Options& /*options*/,
                           const PassSettings& /*settings*/) {
  return Run(program);
}

}  // namespace

Pass simplify_pass() {
  return {"simplify",
          "Remove repeated ops, needless copies and unused ops. Clones stay.",
          Claim::SameResults,
          {},
          without_options<run_simplify>};
}

Pass cse_pass() {
  return {"cse",
          "Merge ops that compute the same, within each phase. Clones stay.",
          Claim::SameResults,
          {},
          without_options<run_cse>};
}

Pass dce_pass() {
  return {"dce",
          "Remove ops whose results and writes nothing uses.",
          Claim::SameResults,
          {},
          without_options<run_dce>};
}

Pass remove_asserts_pass() {
  return {"remove-asserts",
          "Remove assertions; a later dce removes their conditions.",
          Claim::SameButForAsserts,
          {},
          without_options<run_remove_asserts>};
}

}  // namespace graphopt
