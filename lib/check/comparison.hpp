#pragma once

// What the parts of the proof and of the diff share.

#include "check/numbering.hpp"

namespace graphopt::check {

/// Two programs, numbered with one table.
struct Comparison {
  Comparison(const Program& first, const Program& second, const NumberingOptions& options)
      : Comparison(first, second, options, options) {}
  Comparison(const Program& first, const Program& second, const NumberingOptions& for_a,
             const NumberingOptions& for_b)
      : a(first, terms, for_a), b(second, terms, for_b) {}

  Terms terms;
  Numbering a;
  Numbering b;
};

/// An output, a state tensor or a token, with its term in each program.
struct Observable {
  std::string name;
  TermId in_a = 0;
  TermId in_b = 0;
};

struct Divergence {
  OpId op = kNone;  ///< In B.
  std::string text;
  bool depends_on_unknown_op = false;  ///< The two agree if an op with no facts leaves its operands alone.
};

/// Follows two unequal terms down to the first op at which they differ.
Divergence trace_divergence(const Comparison& comparison, const Observable& observable);

/// For inputs of both programs, a key such as `constant` in which their files differ.
std::map<std::string, std::string> find_changed_input_keys(const Program& a, const Program& b);

/// How many gradients reach A's update, if B computes each of them too and its updates depend on those alone.
/// Otherwise 0. `updated` is the state that differs.
std::size_t count_kept_gradients(const Comparison& comparison, const std::vector<Observable>& updated);

/// Describes the first transfer that races with other ops; empty if none does. Until its wait, nothing may
/// touch the target of a copy to the device, nor write or free the source of a copy to the host.
std::string find_race(const Program& program);

struct Matching {
  std::vector<OpId> match_in_a;  ///< By op of B, or kNone; the next is by op of A.
  std::vector<OpId> match_in_b;
  std::vector<bool> repeats;        ///< By op of B: it has no match, but does what an op of A does.
  std::vector<std::string> change;  ///< By op of B: how it differs from its match; empty if it does not.
};

/// Pairs ops by what they read and compute, whatever their names and order. An op that differs is still
/// paired if its place is clear, so that one change does not spread to all later ops. If it
/// `looks_for_layers`, an op that only reads an inserted layer's result in place of its operand has not
/// changed.
Matching match_ops(const Comparison& comparison, bool looks_for_layers = false);

/// B with A's names for the inputs that were only renamed: those of the same kind and type, in order,
/// and around any layer that one of the programs lacks. Nothing if there are none.
std::optional<Program> with_input_names_of(const Program& a, const Program& b);

}  // namespace graphopt::check
