#pragma once

// What changed from one program to another, by structure.

#include "check/proof.hpp"

namespace graphopt::diff {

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
  check::Proof proof;

  [[nodiscard]] bool is_different() const;
};

/// Renaming values or reordering independent ops is no difference.
Diff diff(const Program& a, const Program& b);

}  // namespace graphopt::diff
