#pragma once

#include <string>

#include "analysis/exchange.hpp"
#include "check/numbering.hpp"

namespace graphopt::check {

struct Side {
  Side(const Program& source, Terms& terms, bool sets_exchange_apart)
      : program(source),
        numbering(number(
            source, terms,
            sets_exchange_apart ? find_gradient_exchange(source).feeds_update : std::vector<bool>())) {}

  const Program& program;
  Numbering numbering;
};

/// Two programs, numbered with one table.
struct Comparison {
  Comparison(const Program& first, const Program& second, bool sets_exchange_apart = false)
      : a(first, terms, sets_exchange_apart), b(second, terms, sets_exchange_apart) {}

  Terms terms;
  Side a;
  Side b;
};

/// Something that a step leaves behind, and what it is in each program.
struct Observable {
  std::string name;
  TermId in_a = 0;
  TermId in_b = 0;
};

struct Divergence {
  OpId op = kNone;  ///< In B.
  std::string text;
  bool hangs_on_unknown_op = false;  ///< The two agree if an op with no facts leaves its operands alone.
};

/// For inputs of both programs, a key such as `constant` in which their files differ.
std::map<std::string, std::string> find_changed_input_keys(const Program& a, const Program& b);

/// Follows two unequal terms down to the first op at which they part.
Divergence trace_divergence(const Comparison& comparison, const Observable& observable);

/// How many gradients reach A's update, if B computes each of them too and its updates rest on those alone.
/// Otherwise kNone. `updated` is the state that differs.
std::uint32_t count_kept_gradients(const Comparison& comparison, const std::vector<Observable>& updated);

}  // namespace graphopt::check
