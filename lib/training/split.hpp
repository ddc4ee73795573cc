#pragma once

// A step as two programs, of which the second reads what the first saves.

#include <optional>

#include "ir/manifest.hpp"
#include "ir/program.hpp"

namespace graphopt {

struct Halves {
  Program forward;  ///< Prepared, as is the other.
  std::optional<Program> backward;
  Manifest manifest;
};

/// Ops keep their order, and so any plan for memory. The update, if there is one, goes with the backward
/// pass.
Halves split_step(const Program& program);

/// Only what the forward pass's outputs need, in test mode.
Halves keep_inference(const Program& program);

}  // namespace graphopt
