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

/// The program with each op that overwrites a storage which nothing can see afterwards, in the form that
/// returns new storage. Nothing if it has no such op.
std::optional<Program> with_ops_out_of_place(const Program& program);

/// Describes the first transfer that races with other ops; empty if none does. Until its wait, nothing may
/// touch the target of a copy to the device, nor write or free the source of a copy to the host.
std::string find_race(const Program& program);

}  // namespace graphopt::check
