#pragma once

// A program as kernels, buffers and the commands that order them. It is the same for every device.

#include <array>

#include "ir/program.hpp"
#include "kernels/emitter.hpp"
#include "runtime/backend.hpp"

namespace graphopt::runtime {

using kernels::Buffer;
using kernels::BufferId;
using kernels::Index;
using kernels::View;
using Region = Buffer::Region;

struct Command {
  enum class Kind : std::uint8_t {
    Launch,  ///< Kernel `id`.
    Copy,    ///< Buffer `from` into buffer `id`.
    Record,  ///< Event `id`.
    Wait,
    Hold,  ///< Buffer `id` is alive here. Only `schedule` sees these.
    Free,  ///< Buffer `id` is dead from here on.
  };
  Kind kind = Kind::Launch;
  Queue queue = Queue::Compute;
  OpId op = 0;
  std::uint32_t id = 0;
  BufferId from = kNone;
};

struct Executable {
  std::vector<Buffer> buffers;
  std::vector<std::int64_t> offsets;    ///< Of each buffer in its region.
  std::array<std::int64_t, 4> sizes{};  ///< Of each region.
  std::vector<kernels::Kernel> kernels;
  std::vector<Command> commands;  ///< In the order of their ops.
  EventId events = 0;
  std::vector<View> values;  ///< Absent for one that is no tensor.
  View generator;
  View status;

  [[nodiscard]] std::int64_t size_of(Region region) const {
    return sizes.at(static_cast<std::size_t>(region));
  }
};

/// Throws an Error that lists every op without a kernel.
Executable compile(const Program& program, std::int64_t ranks = 1);

/// Turns each op's launches, copies and holds into `commands`, with the waits that they need, and lays out
/// memory. Outputs are held by one past the last op.
void schedule(Executable& executable, std::vector<Command> work, OpId op_count);

}  // namespace graphopt::runtime
