#pragma once

#include <map>
#include <string>
#include <vector>

#include "check/terms.hpp"
#include "ir/program.hpp"

namespace graphopt::check {

/// Where a program first computed or read a term.
struct Site {
  bool occurs = false;
  OpId op = kNone;
  ValueId value = kNone;
};

/// A program, executed on symbols.
struct Numbering {
  std::vector<TermId> of_value;  ///< As defined.
  std::vector<TermId> outputs;

  struct Contents {
    ValueId input = kNone;
    TermId before = 0;
    TermId after = 0;
    std::vector<OpId> writers;
  };
  std::map<std::string, Contents> inputs;

  std::vector<TermId> asserts;
  TermId generator = 0;  ///< After every random draw.
  TermId world = 0;      ///< After every collective and other side effect.

  std::vector<Site> sites;  ///< By term; shorter than the table if it has grown since.
  [[nodiscard]] Site site(TermId term) const { return term < sites.size() ? sites[term] : Site{}; }
};

/// Uses only the ops' facts. Numbering two programs with one table makes their terms comparable.
/// The collectives that `is_apart` marks are not ordered against other side effects.
Numbering number(const Program& program, Terms& terms, const std::vector<bool>& is_apart = {});

}  // namespace graphopt::check
