#pragma once

#include "ir/program.hpp"

namespace graphopt {

/// Starts every `Value::sized` from `program.bindings`, and lists in `program.unbound` what those lack.
///
/// A named dimension is bound by its formula. An unnamed one of an input is bound as `x.1` (input and axis)
/// or, on axis 0, as `batch`. The other unnamed ones are left to shape inference.
void bind_sizes(Program& program);

/// The name that binds a dynamic dimension of an input, or would. Empty for a formula that is not one name.
std::string dimension_name(const Program& program, ValueId input, std::size_t axis);

/// The output that an input is the gradient of, or kNone. The two have the same size.
ValueId primal_output(const Program& program, ValueId input);

/// The names that could be bound in this program.
std::vector<std::string> dimension_names(const Program& program);

}  // namespace graphopt
