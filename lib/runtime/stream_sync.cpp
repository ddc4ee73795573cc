// Orders the compute queue and the copy queue with events.

#include <algorithm>
#include <utility>

#include "runtime/buffer_assignment.hpp"
#include "support/assert.hpp"

namespace graphopt::runtime {
namespace {

using kernels::BufferId;
using Kind = Command::Kind;

// A copy waits for all compute before it, which has made its source and is done with its target's memory.
// Compute waits for the copy before it reads the target, writes the source, or frees either.
class Synchronizer {
 public:
  explicit Synchronizer(Executable& executable)
      : executable_(executable), written_by_(executable.buffers.size(), 0), read_by_(written_by_) {}

  void add(const Command& command) {
    if (command.kind == Kind::Copy) return add_copy(command);
    const kernels::Kernel& kernel = executable_.kernels[command.id];
    for (std::size_t i = 0; i < kernel.views.size(); ++i) {
      const BufferId buffer = kernel.views[i].buffer;
      wait_for(kernels::may_write(kernel, i) ? std::max(written_by_[buffer], read_by_[buffer])
                                             : written_by_[buffer],
               command.op);
    }
    executable_.commands.push_back(command);
    has_computed_ = true;
  }

  void free(BufferId buffer, OpId op) {
    wait_for(std::max(written_by_[buffer], read_by_[buffer]), op);
    executable_.commands.push_back({Kind::Free, Queue::Compute, op, buffer});
    has_computed_ = true;
  }

 private:
  void add_copy(const Command& copy) {
    std::vector<Command>& commands = executable_.commands;
    if (std::exchange(has_computed_, false)) {
      commands.push_back({Kind::Record, Queue::Compute, copy.op, executable_.events});
      commands.push_back({Kind::Wait, Queue::Copy, copy.op, executable_.events++});
    }
    commands.push_back(copy);
    commands.push_back({Kind::Record, Queue::Copy, copy.op, executable_.events});
    written_by_[copy.id] = read_by_[copy.from] = ++executable_.events;
  }

  // Copies end in order, so waiting for one is waiting for all before it.
  void wait_for(EventId after_event, OpId op) {
    if (after_event <= awaited_) return;
    executable_.commands.push_back({Kind::Wait, Queue::Compute, op, after_event - 1});
    awaited_ = after_event;
  }

  Executable& executable_;
  std::vector<EventId> written_by_;  ///< By buffer: 1 + the event that ends a copy, or 0 for none.
  std::vector<EventId> read_by_;
  EventId awaited_ = 0;
  bool has_computed_ = false;
};

}  // namespace

void schedule(Executable& executable, const std::vector<Command>& work,
              const std::vector<std::pair<OpId, BufferId>>& held, OpId op_count) {
  const std::vector<BufferInterval> intervals = assign_buffers(executable, work, held);
  std::vector<std::vector<BufferId>> freed_after(op_count + 1);
  for (BufferId id = 0; id < intervals.size(); ++id) {
    if (executable.buffers[id].region == kernels::Buffer::Region::Arena && intervals[id].first != kNone)
      freed_after[intervals[id].last].push_back(id);
  }
  Synchronizer synchronizer(executable);
  auto next = work.begin();
  for (OpId op = 0; op < op_count; ++op) {
    for (; next != work.end() && next->op == op; ++next) synchronizer.add(*next);
    for (const BufferId buffer : freed_after[op]) synchronizer.free(buffer, op);
  }
  GRAPHOPT_ASSERT(next == work.end());  // it was in the order of the ops
}

}  // namespace graphopt::runtime
