#pragma once

#include "analysis/cost.hpp"
#include "analysis/phases.hpp"
#include "plan/problem.hpp"

namespace graphopt {

/// States a program as a planning problem. This is where facts become what may be replayed, and when.
plan::Problem build_problem(const Program& program, const Device& device, plan::Ordering ordering);

/// The part of that for a free ordering: any order of the ops that respects these gives the same results.
void add_dependencies(const Program& program, plan::Problem& problem);

/// What a clone reads in place of the running statistic in `slot`: its next value, if the op returns that.
/// A framework may refuse a backward pass that holds a buffer which another call has since updated.
ValueId statistic_for_replay(const Op& op, Slot slot);

/// Why an op can never be run again; empty if it can.
std::string_view obstacle_to_replay(const Program& program, const Op& op);

}  // namespace graphopt
