#pragma once

#include "fit/fit.hpp"
#include "plan/problem.hpp"

namespace graphopt {

/// The effect of `fit`'s pins: the options by which a user says what to keep, recompute or offload.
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
