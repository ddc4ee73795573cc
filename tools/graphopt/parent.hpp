#pragma once

namespace graphopt::cli {

/// If GRAPHOPT_PARENT has the id of a process, as the bridges set it, ends this one soon after that one.
void end_with_parent();

}  // namespace graphopt::cli
