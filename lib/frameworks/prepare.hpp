#pragma once

#include "ir/program.hpp"

namespace graphopt {

/// Readies a program that was just read or built: derives its facts, checks its structure, and sizes its
/// values by `program.bindings`. Facts of Paddle ops are derived afresh; those of ATen ops are completed.
void prepare(Program& program);

/// The ops that rebuild result 0 of `op` from its mask, as a sized program of their own, for the planner to
/// price. Its inputs stand for the op's present operands and then the mask.
Program mask_replay(const Program& program, const Op& op);

}  // namespace graphopt
