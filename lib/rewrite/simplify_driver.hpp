#pragma once

// The passes that only remove ops: simplify, cse, dce and remove-asserts.

#include "rewrite/pass_result.hpp"

namespace graphopt {

PassResult run_simplify(const Program& input);
PassResult run_cse(const Program& input);
PassResult run_dce(const Program& input);
PassResult run_remove_asserts(const Program& input);

}  // namespace graphopt
