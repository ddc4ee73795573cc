#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ir/program.hpp"

namespace graphopt::check {

enum class Verdict : std::uint8_t { Proved, Different, Unknown };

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
  std::size_t dropped_asserts = 0;  ///< Those of A that B lacks, which no verdict counts against it.
  std::size_t gradients = 0;        ///< How many, in that case.
};

/// Shows without executing that from the same inputs and generator state two prepared programs leave the same
/// outputs, state, generator state and side effects. It knows nothing of the passes.
/// If `b_goes_on`, B may have more outputs and side effects.
Proof prove(const Program& a, const Program& b, bool b_goes_on = false);

}  // namespace graphopt::check
