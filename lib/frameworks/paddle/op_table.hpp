#pragma once

#include <string_view>
#include <vector>

#include "ir/facts.hpp"

namespace graphopt::paddle {

/// One op as Paddle defines it. op_table.inc spells operands and results as words with a sign after them:
///
///     x~     only its shape is needed        out=0   shares the storage of operand 0
///     x!     written in place                out<0   is built over operand 0 if that dies here
///     mean+  a running statistic             out?    may be left unallocated
struct Definition {
  std::vector<std::string_view> operands;
  std::vector<std::string_view> results;
  Facts facts;

  /// kNone if it has no such operand.
  [[nodiscard]] Slot operand(std::string_view name) const;
  [[nodiscard]] Slot result(std::string_view name) const;
};

/// Null for anything but a `pd_op.` op that Paddle defines.
const Definition* find_definition(std::string_view op_name);

/// The name without `pd_op.`; empty for an op of another dialect.
std::string_view short_name(std::string_view op_name);

}  // namespace graphopt::paddle
