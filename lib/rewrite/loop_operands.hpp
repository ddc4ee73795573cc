#pragma once

#include "ir/program.hpp"

namespace graphopt {

/// Gives each loop a copy of every initial value that a later op reads, as Paddle may free those values when
/// the loop starts. False if there is none.
bool copy_loop_operands(Program& program);

}  // namespace graphopt
