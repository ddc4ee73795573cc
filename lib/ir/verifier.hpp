#pragma once

#include "ir/program.hpp"

namespace graphopt {

/// Throws unless each value is defined once and before its uses, names are unique, and facts fit their ops.
/// Every analysis relies on this and checks none of it again.
void verify_structure(const Program& program);

}  // namespace graphopt
