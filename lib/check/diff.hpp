#pragma once

// What changed from one program to another, by structure.

#include "check/proof.hpp"

namespace graphopt::check {

enum class ChangeKind : std::uint8_t {
  Same,
  Recomputed,
  Offloaded,
  Compressed,
  Added,
  Removed,
  Changed,
  Tiled
};
std::string_view name_of(ChangeKind kind);

/// An op of either program, or a pair.
struct OpChange {
  ChangeKind kind = ChangeKind::Same;
  OpId in_a = kNone;
  OpId in_b = kNone;
  bool is_helper = false;  ///< A constant, a pack or a fence that exists for another change.
  std::string scope;       ///< Its own, or else that of what it reads.
  std::string detail;
};

struct Diff {
  std::vector<OpChange> ops;        ///< In B's order, with A's other ops where they stood.
  std::vector<std::string> others;  ///< Changes to the inputs, the outputs and the order of effects.
  bool is_reordered = false;
  bool pairs_renamed_inputs = false;  ///< The proof then takes each pair for one input.
  Proof proof;

  [[nodiscard]] bool is_different() const;
};

/// Renaming values or reordering independent ops is no difference.
Diff diff(const Program& a, const Program& b);

/// The changes of one kind in scopes that differ only in their numbers.
struct ChangeGroup {
  ChangeKind kind = ChangeKind::Same;
  std::string scope;
  std::size_t instances = 0;  ///< Of that scope.
  std::size_t ops = 0;
  std::int64_t bytes = 0;                                     ///< Of their results.
  std::vector<std::pair<std::string, std::size_t>> op_types;  ///< The commonest first.
  std::string detail;                                         ///< Of the first.
};

/// Scopes are cut to the greatest depth at which there are at most `most_groups`.
std::vector<ChangeGroup> group_changes(const Program& a, const Program& b, const Diff& diff,
                                       std::size_t most_groups, bool folds_numbers = true);

}  // namespace graphopt::check
