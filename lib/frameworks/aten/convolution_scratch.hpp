#pragma once

// What PyTorch's convolutions allocate on a CPU beside their results, by the fact `kernel`.
// tests/torch/test_convolution_scratch.py holds these rules to the allocator.

#include "frameworks/op_table.hpp"
#include "ir/polynomial.hpp"

namespace graphopt::aten {

Polynomial convolution_scratch(const OpContext& call);
Polynomial convolution_backward_scratch(const OpContext& call);

}  // namespace graphopt::aten
