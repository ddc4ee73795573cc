#pragma once

// A program as kernels, buffers and the commands that order them. It is the same for every device.

#include <array>

#include "ir/program.hpp"
#include "kernels/emitter.hpp"
#include "runtime/backend.hpp"

namespace graphopt::runtime {

struct Command {
  enum class Kind : std::uint8_t {
    Launch,  ///< Kernel `id`.
    Copy,    ///< Buffer `from` into buffer `id`.
    Record,  ///< Event `id`.
    Wait,
    Free,  ///< Buffer `id` is dead from here on.
  };
  Kind kind = Kind::Launch;
  Queue queue = Queue::Compute;
  OpId op = 0;
  std::uint32_t id = 0;
  kernels::BufferId from = kNone;
};

struct Executable {
  std::vector<kernels::Buffer> buffers;
  std::vector<std::int64_t> offsets;    ///< Of each buffer in its region.
  std::array<std::int64_t, 4> sizes{};  ///< Of each region.
  std::vector<kernels::Kernel> kernels;
  std::vector<Command> commands;  ///< In the order of their ops.
  EventId events = 0;
  std::vector<kernels::View> values;  ///< Absent for one that is no tensor.
  kernels::View generator;
  kernels::View status;

  [[nodiscard]] std::int64_t size_of(kernels::Buffer::Region region) const {
    return sizes.at(static_cast<std::size_t>(region));
  }
};

/// Throws an Error that lists every op without a kernel.
Executable compile(const Program& program, std::int64_t ranks = 1);

/// Turns each op's launches and copies into `commands`, with the waits that they need, and lays out memory.
/// `held` pairs an op with a buffer that it keeps alive, in order; outputs are held by one past the last op.
void schedule(Executable& executable, const std::vector<Command>& work,
              const std::vector<std::pair<OpId, kernels::BufferId>>& held, OpId op_count);

}  // namespace graphopt::runtime
