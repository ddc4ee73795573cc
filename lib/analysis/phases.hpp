#pragma once

#include <vector>

#include "ir/program.hpp"

namespace graphopt {

struct Phases {
  std::vector<Phase> of_op;
  OpId backward_begin = 0;  ///< The first backward op, or the op count if there is none.

  [[nodiscard]] bool has_backward() const { return backward_begin < of_op.size(); }
};

/// Takes the file's marks where it has them and infers the rest; docs/architecture.md gives the rules.
Phases infer_phases(const Program& program);

}  // namespace graphopt
