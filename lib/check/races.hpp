#pragma once

#include <string>

#include "ir/program.hpp"

namespace graphopt::check {

/// The first transfer that races with other ops, in words; empty if none does. Until a wait ends it, nothing
/// may touch what a fetch fills, nor write or free what a copy to the host reads.
std::string find_race(const Program& program);

}  // namespace graphopt::check
