#pragma once

#include "ir/program.hpp"

namespace graphopt::check {

/// `Rounding` says that the two would be equal in exact arithmetic.
enum class Verdict : std::uint8_t { Proved, Different, Unknown, Rounding };

std::string_view name_of(Verdict verdict);

struct Proof {
  Verdict verdict = Verdict::Proved;
  std::string divergence;  ///< The first one, or why there is no verdict.
  std::size_t outputs = 0;
  std::size_t states = 0;  ///< Inputs that either program writes.

  std::vector<std::string> different_outputs;
  std::vector<std::string> different_states;

  /// The verdict is Different, yet outputs, gradients, and all state but the optimizer's are proved equal.
  bool only_updates_differ = false;
  std::size_t gradients = 0;         ///< How many, in that case.
  std::size_t dropped_asserts = 0;   ///< Those of A that B lacks, which no verdict counts against it.
  std::vector<std::string> assumed;  ///< Identities that it needed and could not derive.
  std::vector<std::string>
      assumes;                ///< Those behind the tiler's decompositions, which it applied to A and B.
  std::size_t tiled_ops = 0;  ///< Those of A that B runs in tiles.

  /// Exactly, or up to rounding.
  [[nodiscard]] bool is_equal() const { return verdict == Verdict::Proved || verdict == Verdict::Rounding; }
};

/// Translation validation: shows without executing that, from the same inputs and generator state, two
/// prepared programs leave the same outputs, state, generator state and side effects.
/// If `b_extends_a`, B may have more outputs and side effects. If `b_is_rewrite`, it must scale in place of
/// each averaging all-reduce that it drops, even within the update, which may otherwise differ freely.
Proof prove(const Program& first, const Program& second, bool b_extends_a = false, bool b_is_rewrite = false);

/// One program that runs `first` and then `second`, whose inputs are found by name among the outputs of
/// `first` and then among its inputs. It returns the outputs that `like` has. The result is prepared.
Program join_programs(const Program& first, const Program& second, const Program& like);

}  // namespace graphopt::check
