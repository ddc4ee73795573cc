#pragma once

// Where the GPU kernels of Paddle's fused ops do less than their definitions say.

#include "frameworks/paddle/op_table.hpp"
#include "ir/program.hpp"

namespace graphopt::paddle {

/// Whether the op, though defined with a seed, leaves the generator alone with these attributes.
bool draws_nothing(const Op& op);

/// Where the kernel puts a result.
Placement placement_of(const Op& op, const Definition& definition, Slot result);

}  // namespace graphopt::paddle
