#pragma once

#include <functional>

#include "ir/program.hpp"

namespace graphopt {

/// Fills in those dynamic dimensions of a result that a framework can work out exactly.
using SizeRule = std::function<void(const Op& op, Slot slot, Type& type)>;

/// Sets every `Value::sized` from `program.bindings`, and lists in `program.unbound` what those lack.
///
/// A named dimension is bound by its formula. An unnamed one of an input is bound as `x.1` (input and axis)
/// or, on axis 0, as `batch`. The other unnamed ones are inferred.
void bind_sizes(Program& program, const SizeRule& rule = {});

/// Estimates the unnamed dynamic dimensions of each op's results from the sized types of its operands.
void infer_sizes(Program& program, const SizeRule& rule = {});

/// The names that could be bound in this program.
std::vector<std::string> dimension_names(const Program& program);

}  // namespace graphopt
