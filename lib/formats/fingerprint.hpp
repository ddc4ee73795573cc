#pragma once

// Finds edited ops by hashing, so that a pass has no flag to set. A reader stores the fingerprints of each op
// in `Op::source`. A writer reuses the op's old text only if they still match.

#include <functional>

#include "ir/program.hpp"

namespace graphopt {

/// Of all that the program's format stores about `op`, except its facts.
std::uint64_t fingerprint(const Program& program, const Op& op);

/// Of the facts that graphopt JSON can declare. It is 0 if there are none.
std::uint64_t fingerprint(const Facts& facts);

/// Changes facts in a way that `prepare` repeats after every read, and so does not count as an edit.
void derive_facts(Op& op, const auto& change) {
  op.source.facts_fingerprint -= fingerprint(op.facts);
  change(op.facts);
  op.source.facts_fingerprint += fingerprint(op.facts);
}

/// Visits those facts that are not at their defaults, under their keys in graphopt JSON.
void for_each_declared_fact(const Facts& facts,
                            const std::function<void(std::string_view, const AttributeValue&)>& visit);

}  // namespace graphopt
