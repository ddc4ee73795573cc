#pragma once

#include <cstdint>
#include <vector>

#include "analysis/phases.hpp"
#include "ir/program.hpp"

namespace graphopt {

/// What one step allocates. Storage is freed after the last op that reads its contents; outputs stay.
struct Memory {
  std::int64_t peak = 0;
  OpId peak_op = kNone;
  std::int64_t host_peak = 0;

  // What the peak is made of.
  std::int64_t activations = 0;  ///< Made by the forward pass.
  std::int64_t recomputed = 0;   ///< Made by clones.
  std::int64_t gradients = 0;    ///< Made by the backward pass for the update or as outputs.
  std::int64_t temporaries = 0;
  std::int64_t scratch = 0;  ///< The part of the temporaries that is inside the kernel.

  // Resident before the step, and not part of the peak.
  std::int64_t data = 0;
  std::int64_t parameters = 0;
  std::int64_t state = 0;

  // Streamed from the host, and not part of `host_peak`.
  std::int64_t streamed_parameters = 0;
  std::int64_t streamed_gradients = 0;  ///< Inputs that the backward pass stores.
  std::int64_t streamed_state = 0;

  [[nodiscard]] std::int64_t streamed() const {
    return streamed_parameters + streamed_gradients + streamed_state;
  }
  [[nodiscard]] std::int64_t resident() const { return data + parameters + state; }
  [[nodiscard]] std::int64_t total() const { return peak + resident(); }
};

/// The four parts of `Memory::peak`.
enum class MemoryUse : std::uint8_t { Activation, Recomputed, Gradient, Temporary };
std::string_view name_of(MemoryUse use);

/// A storage that the step allocates on the device, from one op up to and including another.
struct LiveRange {
  ValueId value = kNone;  ///< kNone for a kernel's scratch.
  OpId defined_at = 0;
  OpId last = 0;
  std::int64_t bytes = 0;
  MemoryUse use = MemoryUse::Temporary;
};

/// In the order of allocation.
std::vector<LiveRange> find_live_ranges(const Program& program, const Phases& phases);

/// For each value, the dying operand that it is built over, or kNone.
std::vector<ValueId> find_reuses(const Program& program);

/// The peak of the values alone, which is what the runtime's arena holds.
std::int64_t peak_without_scratch(const Program& program);

/// The peak if each storage is freed only after the next op that allocates. On a CPU Paddle frees on another
/// thread, which is about that late.
std::int64_t peak_with_late_frees(const Program& program);

Memory measure_memory(const Program& program, const Phases& phases);
inline Memory measure_memory(const Program& program) {
  return measure_memory(program, infer_phases(program));
}

}  // namespace graphopt
