#pragma once

#include "ir/program.hpp"

namespace graphopt {

/// Sets the `lengths` fact of ops on dynamic vectors whose length is looked up in a constant table, as `dgc`
/// does for the stages of its ramp. It is forward propagation, guided by each record's `length_role`.
void infer_lengths(Program& program, const std::vector<OpId>& producers);

}  // namespace graphopt
