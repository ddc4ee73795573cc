#pragma once

#include "ir/program.hpp"

namespace graphopt {

/// Readies a program that was just read or built: derives its facts, checks its structure, and sizes its
/// values by `program.bindings`. Facts of Paddle ops are derived afresh; those of ATen ops are completed.
void prepare(Program& program);

}  // namespace graphopt
