#pragma once

#include <set>

#include "ir/program.hpp"

namespace graphopt {

/// Replaces each op that cannot be cut as it is, such as a mean, by its record's decomposition. If
/// `draws_masks_apart`, so too a dropout: its mask is drawn whole, and applied by an op that can be cut.
/// `assumes` gains the identity behind each decomposition that is used.
Program decompose_for_tiling(const Program& program, bool draws_masks_apart,
                             std::set<std::string>* assumes = nullptr);

}  // namespace graphopt
