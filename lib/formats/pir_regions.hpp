#pragma once

// Gives a new op its regions.

#include <map>

#include "ir/builder.hpp"

namespace graphopt {

/// The block of a new region. Its ops are those of `program`, and end with the `yield`.
struct NewBlock {
  const Program& program;
  std::vector<ValueId> arguments;
  std::map<ValueId, ValueId> captured;  ///< For a value that it uses and does not define: the outer one.
};

/// Sets all that `op` holds of its regions, as if it had been read. Their values get new numbers.
void set_pir_regions(Builder& outer, Op& op, const std::vector<NewBlock>& blocks);

}  // namespace graphopt
