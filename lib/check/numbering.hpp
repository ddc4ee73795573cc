#pragma once

// Value numbering. Memory is versioned by storage, as in LLVM's MemorySSA, and a token orders each of the
// random generator and the other side effects.

#include <functional>
#include <map>

#include "check/terms.hpp"
#include "ir/program.hpp"

namespace graphopt::check {

struct NumberingOptions {
  bool assumes_copies = false;  ///< Believes an unknown op that is declared a copy.

  /// If not 0, numbers what one of so many ranks computes before any exchange of gradients.
  std::int64_t local_ranks = 0;

  /// Is shown each op that computes, with packs opened. It may give a result another term, of an equal value.
  std::function<void(OpId, std::span<const TermId> operands, std::span<TermId> results)> observe;
};

/// A program, executed on symbols. Two that are numbered with one table have comparable terms.
struct Numbering {
  Numbering(const Program& source, Terms& table, const NumberingOptions& options = {});

  /// Where the program first computed or read a term.
  struct Site {
    bool occurs = false;
    OpId op = kNone;
    ValueId value = kNone;
  };
  [[nodiscard]] Site site(TermId term) const { return term < sites.size() ? sites[term] : Site{}; }

  struct Input {
    ValueId value = kNone;
    TermId before = 0;
    TermId after = 0;
    std::vector<OpId> writers;
  };

  const Program& program;
  const Terms& terms;
  std::vector<TermId> of_value;  ///< As defined.
  std::vector<TermId> outputs;
  std::map<std::string, Input> inputs;
  std::vector<TermId> asserts;
  TermId generator = 0;     ///< The token after every random draw.
  TermId effects = 0;       ///< The token after every collective and other side effect.
  std::vector<Site> sites;  ///< By term.
};

/// Types are compared as text, since a file may spell one type in several ways.
inline const std::string& type_text(const Program& program, ValueId value) {
  return program.types.text(program.values[value].type);
}

}  // namespace graphopt::check
