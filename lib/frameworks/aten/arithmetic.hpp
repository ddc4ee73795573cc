#pragma once

#include "frameworks/tensor_builder.hpp"

namespace graphopt::aten {

/// For steps that graphopt.torch exported. docs/pytorch.md says how their ops and arguments are spelt.
const TensorBuilder& arithmetic();

bool commutes(const Op& op);

/// False, with nothing appended, for an op that is the same in both modes.
bool append_in_test_mode(Builder& builder, const Op& op);

}  // namespace graphopt::aten
