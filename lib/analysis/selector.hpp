#pragma once

#include <string>
#include <vector>

#include "ir/program.hpp"

namespace graphopt {

struct Selection {
  std::vector<OpId> ops;
  std::vector<ValueId> values;

  /// `values`, but of a module call only those that later ops before `end` read: the module's results.
  std::vector<ValueId> results;
};

/// Selects by `name:GLOB`, `%ID`, `op:GLOB` or `scope:GLOB`. With no prefix, the first of these kinds that
/// matches anything is meant. Op types and scopes are sought among the first `end` ops.
/// Throws if nothing matches.
Selection select(const Program& program, const std::string& selector, OpId end);

/// The inputs that the selectors name, or that the ops which they select read, in order. Throws if one finds
/// none.
std::vector<ValueId> select_inputs(const Program& program, const std::vector<std::string>& selectors);

/// The candidates for a "did you mean" suggestion.
std::vector<std::string> selectable_names(const Program& program);

/// Whether `glob` matches the op's name, with or without its dialect and overload.
bool op_type_matches(const std::string& glob, const Op& op);

}  // namespace graphopt
