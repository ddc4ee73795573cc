#include "runtime/executor.hpp"

#include <cstring>

#include "support/assert.hpp"
#include "support/text.hpp"

namespace graphopt::runtime {
namespace {

using Kind = Command::Kind;

constexpr std::int64_t kMostLoopTurns = 100'000;

/// Calls `move(at in the buffer, at in the row-major tensor, count)`, in bytes, for each contiguous run of
/// `view`.
template <typename Move>
void for_each_run(const View& view, const Move& move) {
  const auto size = static_cast<std::size_t>(bytes_of(view.element));
  const Index run = view.is_contiguous() ? view.elements() : 1;
  for (Index i = 0; i < view.elements(); i += run)
    move(static_cast<std::size_t>(view.locate(i)) * size, static_cast<std::size_t>(i) * size,
         static_cast<std::size_t>(run) * size);
}

}  // namespace

Executor::Executor(const Program& program, Executable executable, std::unique_ptr<Backend> backend,
                   std::optional<std::int64_t> memory_limit)
    : program_(program), executable_(std::move(executable)), backend_(std::move(backend)) {
  std::size_t workspace = 0;
  for (const kernels::Kernel& kernel : executable_.kernels)
    workspace = std::max(workspace, backend_->prepare(kernel));
  footprint_ = {executable_.size_of(Region::Arena),
                executable_.size_of(Region::Scratch) + static_cast<std::int64_t>(workspace),
                executable_.size_of(Region::Resident), executable_.size_of(Region::Host)};
  const std::string needs = fmt::format(
      "the program needs {} ({} bytes): {} of arena, {} of scratch and {} resident",
      format_bytes(footprint_.on_device()), footprint_.on_device(), format_bytes(footprint_.arena),
      format_bytes(footprint_.scratch), format_bytes(footprint_.resident));
  if (memory_limit && footprint_.on_device() > *memory_limit)
    throw Error(fmt::format("out of memory: the limit is {}, and {}", format_bytes(*memory_limit), needs),
                Error::Cause::BudgetNotMet);

  for (std::size_t region = 0; region < regions_.size(); ++region) {
    regions_.at(region) = backend_->allocate(static_cast<std::size_t>(executable_.sizes.at(region)) + 64,
                                             static_cast<Region>(region) == Region::Host);
    if (regions_.at(region) == nullptr) cannot_run("{} has too little memory: {}", device(), needs);
  }
  for (kernels::Kernel& kernel : executable_.kernels) {
    for (View& view : kernel.views) view.data = address_of(view.buffer);
  }
  backend_->fill(regions_.at(static_cast<std::size_t>(Region::Resident)), std::byte{0},
                 static_cast<std::size_t>(footprint_.resident));
  std::memset(regions_.at(static_cast<std::size_t>(Region::Host)), 0,
              static_cast<std::size_t>(footprint_.host));
  backend_->finish();
  for (BufferId id = 0; id < executable_.buffers.size(); ++id) {
    const std::string& contents = executable_.buffers[id].contents;
    if (!contents.empty()) backend_->upload(address_of(id), contents.data(), contents.size());
  }
}

std::byte* Executor::address_of(BufferId buffer) const {
  return regions_.at(static_cast<std::size_t>(executable_.buffers[buffer].region)) +
         executable_.offsets[buffer];
}

void Executor::write(const View& view, const Tensor& tensor) {
  GRAPHOPT_ASSERT(std::ssize(tensor.bytes) == view.elements() * bytes_of(view.element));
  if (view.is_contiguous())
    return backend_->upload(address_of(view.buffer), tensor.bytes.data(), tensor.bytes.size());
  std::string memory(tensor.bytes.size(), '\0');
  for_each_run(view, [&](std::size_t in_buffer, std::size_t in_tensor, std::size_t count) {
    std::memcpy(&memory[in_buffer], &tensor.bytes[in_tensor], count);
  });
  backend_->upload(address_of(view.buffer), memory.data(), memory.size());
}

Tensor Executor::read(const View& view) const {
  Tensor tensor{Type::tensor(view.element, view.shape())};
  std::string memory(static_cast<std::size_t>(view.extent() * bytes_of(view.element)), '\0');
  backend_->download(memory.data(), address_of(view.buffer), memory.size());
  tensor.bytes.resize(static_cast<std::size_t>(tensor.type.bytes()));
  for_each_run(view, [&](std::size_t in_buffer, std::size_t in_tensor, std::size_t count) {
    std::memcpy(&tensor.bytes[in_tensor], &memory[in_buffer], count);
  });
  return tensor;
}

void Executor::exchange(const kernels::Collective& collective, const std::vector<View>& views) {
  if (ranks_ == nullptr) fail("the op needs other ranks");
  backend_->finish();
  Index wanted = 0;
  std::memcpy(&wanted, read(views[2]).bytes.data(), sizeof wanted);
  const auto count = static_cast<std::size_t>(std::clamp<Index>(wanted, 0, views[1].elements()));
  const Element element = views[1].element;
  const std::size_t bytes = count * static_cast<std::size_t>(bytes_of(element));
  std::byte* to = address_of(views[0].buffer);
  const std::byte* from = address_of(views[1].buffer) + views[1].offset * bytes_of(element);
  collective.gathers ? ranks_->gather(to, from, bytes) : ranks_->sum(to, from, count, element);
  bytes_sent_ += static_cast<std::int64_t>(bytes);
}

void Executor::use_stack(const kernels::Stack& stack, const View& view) {
  using Action = kernels::Stack::Action;
  std::vector<std::string>& entries = stacks_[stack.id];
  backend_->finish();
  if (stack.action == Action::Push) return entries.push_back(read(view).bytes);
  if (stack.action == Action::HasElements)
    return write(view, {{}, std::string(1, entries.empty() ? '\0' : '\1')});
  if (entries.empty() || std::ssize(entries.back()) != view.elements() * bytes_of(view.element))
    fail("a stack is asked for a tensor that was not put on it");
  write(view, {{}, std::move(entries.back())});
  entries.pop_back();
}

/// The command to issue next, which after a jump is not the one that follows.
Executor::Cursor Executor::after(Cursor command) {
  const kernels::Kernel* kernel = command->kind == Kind::Launch ? &executable_.kernels[command->id] : nullptr;
  const auto* jump = kernel == nullptr ? nullptr : std::get_if<kernels::Jump>(&kernel->parameters);
  if (jump == nullptr) return command + 1;
  if (!kernel->views.empty()) {
    backend_->finish();
    if (read(kernel->views[0]).bytes[0] != 0) return command + 1;
  }
  const OpId op = command->op;
  if (jump->target <= command->id) {
    if (++loop_turns_ > kMostLoopTurns)
      cannot_run("{}: the step's loops have not ended after {} turns", program_.place(op), kMostLoopTurns);
    while (command->kind != Kind::Launch || command->id != jump->target) --command;
    return command;
  }
  // Later ops count on the waits among the kernels that are passed over.
  for (; command != executable_.commands.end() && command->op == op; ++command) {
    if (command->kind == Kind::Free || (command->kind == Kind::Launch && command->id == jump->target)) break;
    if (command->kind == Kind::Wait) backend_->wait(command->queue, command->id);
  }
  return command;
}

void Executor::issue(const Command& command, const StepOptions& options) {
  switch (command.kind) {
    case Kind::Launch: {
      const kernels::Kernel& kernel = executable_.kernels[command.id];
      if (const auto* collective = std::get_if<kernels::Collective>(&kernel.parameters))
        return exchange(*collective, kernel.views);
      if (const auto* stack = std::get_if<kernels::Stack>(&kernel.parameters))
        return use_stack(*stack, kernel.views[0]);
      if (!std::holds_alternative<kernels::Jump>(kernel.parameters)) backend_->launch(kernel);
      return;
    }
    case Kind::Copy:
      return backend_->copy(address_of(command.id), address_of(command.from), bytes_in(command.id));
    case Kind::Record: return backend_->record(command.queue, command.id);
    case Kind::Wait: return backend_->wait(command.queue, command.id);
    case Kind::Hold: return;
    case Kind::Free:
      if (options.poisons) backend_->fill(address_of(command.id), std::byte{0xff}, bytes_in(command.id));
  }
}

std::int64_t Executor::step(const StepOptions& options) {
  bytes_sent_ = loop_turns_ = 0;
  stacks_.clear();
  const EventId start = executable_.events;
  EventId next_event = start + 1;
  std::vector<const Command*> timed;  // each has the next two events around it
  if (options.times != nullptr) backend_->record(Queue::Compute, start);
  auto command = executable_.commands.cbegin();
  for (OpId op = 0; op < program_.op_count(); ++op) {
    bool has_worked = false;
    for (; command != executable_.commands.end() && command->op == op; command = after(command)) {
      const bool is_work = command->kind == Kind::Launch || command->kind == Kind::Copy;
      const bool is_timed = is_work && options.times != nullptr;
      if (is_timed) backend_->record(timed.emplace_back(&*command)->queue, next_event++);
      issue(*command, options);
      if (is_timed) backend_->record(command->queue, next_event++);
      has_worked |= is_work;
    }
    if (options.after_each_op && has_worked) {
      backend_->finish();
      options.after_each_op(op);
    }
  }
  backend_->finish();

  for (EventId i = 0; options.times != nullptr && i < timed.size(); ++i) {
    const EventId before = start + 1 + 2 * i;
    if (i == 0 || timed[i - 1]->op != timed[i]->op)
      options.times->push_back({timed[i]->op, timed[i]->queue, backend_->seconds_between(start, before)});
    options.times->back().seconds =
        backend_->seconds_between(start, before + 1) - options.times->back().start;
  }
  std::int32_t status = 0;
  std::memcpy(&status, read(executable_.status).bytes.data(), sizeof status);
  if (status != 0) fail("{}: an index is out of range", program_.place(static_cast<OpId>(status - 1)));
  return bytes_sent_;
}

}  // namespace graphopt::runtime
