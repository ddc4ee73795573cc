#pragma once

// Every identity between ops that the proof uses; docs/architecture.md states them. They are written apart
// from the code that rewrites programs, so that a bug there cannot prove itself. `arguments` are the terms of
// an op's operands.

#include "check/numbering.hpp"

namespace graphopt::check {

enum class CopyKind : std::uint8_t {
  None,
  Known,
  Declared,  ///< The op is unknown, and only its file says that it copies.
};

/// copy(x) = x.
CopyKind copy_kind(const Program& program, const Op& op);

/// Rewrites `arguments` by commutativity, and by softmax(x + zeros) = softmax(x).
void canonicalize(const Numbering& numbering, const Op& op, std::span<TermId> arguments);

/// The result of a dropout, if `op` rebuilds that from its mask.
std::optional<TermId> match_dropout(const Numbering& numbering, const Op& op,
                                    std::span<const TermId> arguments);

/// The factor, if `op` only multiplies operand 0 by a constant.
std::optional<double> match_scaling(const Numbering& numbering, const Op& op,
                                    std::span<const TermId> arguments);

/// By op: it is declared a copy, and the proof would accept operand 0 in place of its result.
std::vector<bool> find_removable_copies(const Program& program);

}  // namespace graphopt::check
