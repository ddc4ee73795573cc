#pragma once

#include "frameworks/arithmetic.hpp"

namespace graphopt::aten {

/// For steps that graphopt.torch exported. docs/pytorch.md says how their ops and arguments are spelt.
const Arithmetic& arithmetic();

}  // namespace graphopt::aten
