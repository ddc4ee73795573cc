#pragma once

#include "ir/program.hpp"

namespace graphopt {

/// Readies a program that was just read or built: derives its facts, checks its structure, and sizes its
/// values by `program.bindings`. No fact that a pass left behind about a known op survives this.
void prepare(Program& program);

/// The ops that rebuild result 0 of `op` from its mask, as a prepared program of their own. Its inputs
/// stand for the op's present operands and then the mask.
Program mask_replay(const Program& program, const Op& op);

}  // namespace graphopt
