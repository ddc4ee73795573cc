#pragma once

#include <optional>

#include "ir/program.hpp"

namespace graphopt {

/// A startup program that sets the state which passes have added to zero, in the framework's own scope.
/// Nothing if they have added none, or if the framework has no startup programs.
std::optional<Program> startup_for_added_state(const Program& program);

}  // namespace graphopt
