// Orders the compute queue and the copy queue with events.

#include "runtime/buffer_assignment.hpp"

namespace graphopt::runtime {

// A copy waits for all compute before it, which has made its source and is done with its target's memory.
// Compute waits for the copy before it reads the target, writes the source, or frees either.
void schedule(Executable& executable, std::vector<Command> work, OpId op_count) {
  using Kind = Command::Kind;
  const std::vector<BufferInterval> intervals = assign_buffers(executable, work);
  std::erase_if(work, [](const Command& command) { return command.kind == Kind::Hold; });
  for (BufferId id = 0; id < intervals.size(); ++id) {
    const BufferInterval& live = intervals[id];
    if (executable.buffers[id].region == Region::Arena && live.first != kNone && live.last < op_count)
      work.push_back({Kind::Free, Queue::Compute, live.last, id});
  }
  std::ranges::stable_sort(work, {}, &Command::op);

  std::vector<Command>& commands = executable.commands;
  std::vector<EventId> written_by(intervals.size());  // by buffer: 1 + the event that ends a copy, or 0
  std::vector<EventId> read_by(intervals.size());
  EventId awaited = 0;  // copies end in order, so waiting for one is waiting for all before it
  const auto wait_for = [&](OpId op, BufferId buffer, bool changes_it) {
    const EventId needed = std::max(written_by[buffer], changes_it ? read_by[buffer] : 0);
    if (needed > awaited) commands.push_back({Kind::Wait, Queue::Compute, op, needed - 1});
    awaited = std::max(awaited, needed);
  };
  for (const Command& step : work) {
    if (step.kind == Kind::Free) {
      wait_for(step.op, step.id, true);
    } else if (step.kind == Kind::Launch) {
      const kernels::Kernel& kernel = executable.kernels[step.id];
      for (std::size_t i = 0; i < kernel.views.size(); ++i)
        wait_for(step.op, kernel.views[i].buffer, kernels::may_write(kernel, i));
    } else if (!commands.empty() && commands.back().queue == Queue::Compute) {
      commands.push_back({Kind::Record, Queue::Compute, step.op, executable.events});
      commands.push_back({Kind::Wait, Queue::Copy, step.op, executable.events++});
    }
    commands.push_back(step);
    if (step.kind != Kind::Copy) continue;
    commands.push_back({Kind::Record, Queue::Copy, step.op, executable.events});
    written_by[step.id] = read_by[step.from] = ++executable.events;
  }
}

}  // namespace graphopt::runtime
