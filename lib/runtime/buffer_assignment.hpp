#pragma once

// Gives each buffer an offset in its region, ahead of the run.

#include "runtime/executable.hpp"

namespace graphopt::runtime {

struct BufferInterval {
  std::int64_t bytes = 0;
  OpId first = kNone;  ///< The first and the last op during which it is live.
  OpId last = 0;
  std::int64_t offset = 0;
};

/// Sets offsets so that buffers that are live together do not overlap. Returns the size of the arena.
std::int64_t lay_out_arena(std::vector<BufferInterval>& intervals);

/// Sets the executable's offsets and sizes, and returns each buffer's interval. `work` is as for `schedule`.
std::vector<BufferInterval> assign_buffers(Executable& executable, const std::vector<Command>& work);

}  // namespace graphopt::runtime
