#pragma once

#include "ir/program.hpp"

namespace graphopt::check {

/// One program that runs `first` and then `second`, whose inputs are found by name among the outputs of
/// `first` and then among its inputs. It returns the outputs that `like` has. The result is prepared.
Program join_programs(const Program& first, const Program& second, const Program& like);

}  // namespace graphopt::check
