#include <algorithm>

#include "runtime/arena.hpp"
#include "runtime/executable.hpp"

namespace graphopt::runtime {
namespace {

using kernels::BufferId;
using Kind = Command::Kind;
using Region = kernels::Buffer::Region;

constexpr std::int64_t kAlignment = 64;

std::vector<Tenant> find_lifetimes(const Executable& executable, const std::vector<Command>& work,
                                   const std::vector<std::pair<OpId, BufferId>>& held) {
  std::vector<Tenant> lives;
  for (const kernels::Buffer& buffer : executable.buffers)
    lives.push_back({(buffer.bytes + kAlignment - 1) / kAlignment * kAlignment, kNone, 0});
  const auto use = [&](OpId op, BufferId buffer) {
    lives[buffer].first = std::min(lives[buffer].first, op);
    lives[buffer].last = std::max(lives[buffer].last, op);
  };
  for (const Command& command : work) {
    if (command.kind == Kind::Copy) {
      use(command.op, command.id);
      use(command.op, command.from);
    } else {
      for (const kernels::View& view : executable.kernels[command.id].views) use(command.op, view.buffer);
    }
  }
  for (const auto& [op, buffer] : held) use(op, buffer);
  return lives;
}

void lay_out(Executable& executable, const std::vector<Tenant>& lives) {
  executable.offsets.resize(lives.size());
  for (const Region region : {Region::Resident, Region::Arena, Region::Scratch, Region::Host}) {
    std::vector<BufferId> ids;
    std::vector<Tenant> tenants;
    std::int64_t& size = executable.sizes.at(static_cast<std::size_t>(region));
    std::int64_t next = 0;
    OpId op = kNone;
    for (BufferId id = 0; id < lives.size(); ++id) {
      if (executable.buffers[id].region != region || (region != Region::Resident && lives[id].first == kNone))
        continue;
      if (region == Region::Arena || region == Region::Host) {
        ids.push_back(id);
        tenants.push_back(lives[id]);
        continue;
      }
      if (region == Region::Scratch && std::exchange(op, lives[id].first) != lives[id].first) next = 0;
      executable.offsets[id] = next;
      size = std::max(size, next += lives[id].bytes);
    }
    if (!tenants.empty()) size = lay_out_arena(tenants);
    for (std::size_t i = 0; i < ids.size(); ++i) executable.offsets[ids[i]] = tenants[i].offset;
  }
}

// A copy waits for all compute before it, which has made its source and is done with its target's memory.
// Compute waits for the copy before it reads the target, writes the source, or lets either's memory go.
class Synchronizer {
 public:
  explicit Synchronizer(Executable& executable)
      : executable_(executable), filled_by_(executable.buffers.size(), 0), read_by_(filled_by_) {}

  void add(const Command& command) {
    if (command.kind == Kind::Copy) return add_copy(command);
    const kernels::Kernel& kernel = executable_.kernels[command.id];
    for (std::size_t i = 0; i < kernel.views.size(); ++i) {
      const BufferId buffer = kernel.views[i].buffer;
      wait_for(
          kernels::may_write(kernel, i) ? std::max(filled_by_[buffer], read_by_[buffer]) : filled_by_[buffer],
          command.op);
    }
    executable_.commands.push_back(command);
    has_computed_ = true;
  }

  void free(BufferId buffer, OpId op) {
    wait_for(std::max(filled_by_[buffer], read_by_[buffer]), op);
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
    filled_by_[copy.id] = read_by_[copy.from] = ++executable_.events;
  }

  // Copies end in order, so waiting for one is waiting for all before it.
  void wait_for(EventId after_event, OpId op) {
    if (after_event <= awaited_) return;
    executable_.commands.push_back({Kind::Wait, Queue::Compute, op, after_event - 1});
    awaited_ = after_event;
  }

  Executable& executable_;
  std::vector<EventId>
      filled_by_;  ///< By buffer: one more than the event that ends a copy; 0 if there is none.
  std::vector<EventId> read_by_;
  EventId awaited_ = 0;
  bool has_computed_ = false;
};

}  // namespace

void schedule(Executable& executable, const std::vector<Command>& work,
              const std::vector<std::pair<OpId, BufferId>>& held, OpId op_count) {
  const std::vector<Tenant> lives = find_lifetimes(executable, work, held);
  lay_out(executable, lives);
  std::vector<std::vector<BufferId>> dying(op_count + 1);
  for (BufferId id = 0; id < lives.size(); ++id) {
    if (executable.buffers[id].region == Region::Arena && lives[id].first != kNone)
      dying[lives[id].last].push_back(id);
  }
  Synchronizer synchronizer(executable);
  auto next = work.begin();
  for (OpId op = 0; op < op_count; ++op) {
    for (; next != work.end() && next->op == op; ++next) synchronizer.add(*next);
    for (const BufferId buffer : dying[op]) synchronizer.free(buffer, op);
  }
}

}  // namespace graphopt::runtime
