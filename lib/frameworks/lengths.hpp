#pragma once

#include <string_view>

#include "ir/program.hpp"

namespace graphopt {

/// What a framework calls the ops that `note_staged_lengths` has to tell apart.
struct LengthOps {
  std::string_view table;  ///< It gives the whole numbers of its attribute `values`.
  std::string_view values;
  std::string_view lookup;
  std::string_view top_k;
  std::string_view prefix;
  std::string_view concatenation;
};

/// Sets the `lengths` fact of the ops on vectors whose length is looked up in a constant table.
void note_staged_lengths(Program& program, const LengthOps& names);

}  // namespace graphopt
