#pragma once

#include "ir/program.hpp"

namespace graphopt {

/// The program in which each op that has an in-place form overwrites its first operand, if the step has
/// allocated that and has no further use for it. Nothing if there is no such op.
std::optional<Program> write_in_place(const Program& program);

}  // namespace graphopt
