#pragma once

// ATen arguments that can be given in more than one way.

#include "frameworks/lowering.hpp"

namespace graphopt::aten {

/// The items of a list attribute, as JSON text.
std::vector<std::string> items_of(const Lowering& call, std::string_view name);

/// A tensor or a number: the attribute `name` if that is a number, and otherwise the operand in `slot`.
kernels::Formula tensor_or_number(const Lowering& call, Slot slot, std::string_view name);

/// A whole number, which a program with dynamic shapes may compute: `{}` stands for the operand in `slot`.
kernels::Index size_argument(const Lowering& call, std::string_view name, Slot& slot,
                             std::optional<kernels::Index> fallback);

/// The part of `view` that the attributes dim, start, end and step select.
kernels::View slice_of(const Lowering& call, const kernels::View& view, Slot next_operand);

/// Adds one rule under several names, each without its `aten.`.
void add_rule(LoweringRules& rules, std::initializer_list<std::string_view> names, const LoweringRule& rule);

}  // namespace graphopt::aten
