#pragma once

// Tiling needs to know which lengths are equal, and a Paddle file names none. Shape inference gives formulas
// that hold at any sizes, once it is told which of the inputs' dimensions are equal. A tiled program checks
// those equalities as it runs.

#include "ir/extent.hpp"
#include "ir/program.hpp"

namespace graphopt {

/// By a dimension of an input, such as `y.0`: the product of other inputs' dimensions that it equals.
using EqualLengths = std::map<std::string, Extent>;

/// `x.1` for axis 1 of the input `x`.
std::string own_name(const Program& program, ValueId input, std::size_t axis);

/// The program's bindings, and each bound dimension of an input by its own name.
Bindings bound_lengths(const Program& program);

/// Whether the program has dynamic dimensions in a format that does not name them.
bool lacks_names(const Program& program);

/// Those that a tiled program checks.
EqualLengths find_checked_lengths(const Program& program);

/// Those that it checks, if any. Otherwise those that meet in an op, unless their bound sizes differ.
EqualLengths find_equal_lengths(const Program& program);

/// With a formula in the types wherever one holds for all sizes of the inputs.
Program name_lengths(const Program& program, const EqualLengths& equal);

/// As a file has it again. Any other program stays as it is.
Program forget_names(Program program);

}  // namespace graphopt
