#pragma once

// The options by which a user tells `fit` what to keep, recompute or offload.

#include "plan/problem.hpp"
#include "remat/remat.hpp"

namespace graphopt {

struct Pinned {
  std::optional<Program> program;  ///< With what had to be recomputed or offloaded, if anything had to.
  std::vector<ValueId> kept;
  std::vector<ValueId> offloaded;
};

/// Throws, naming both rules, if two pins conflict or a pin conflicts with an op's nature.
Pinned apply_pins(const Program& program, const FitOptions& options, const PassSettings& settings,
                  PassLog& log);

/// Stops a planner from undoing the pins.
void obey_pins(const Pinned& pinned, plan::Problem& problem);

}  // namespace graphopt
