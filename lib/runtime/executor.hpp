#pragma once

// A program, its memory and a device: runs one step after another.

#include <functional>

#include "formats/tensors.hpp"
#include "runtime/executable.hpp"

namespace graphopt::runtime {

struct Footprint {
  std::int64_t arena = 0;    ///< Its high-water mark.
  std::int64_t scratch = 0;  ///< The most that one op's kernels and the device's libraries need.
  std::int64_t resident = 0;
  std::int64_t host = 0;

  [[nodiscard]] std::int64_t on_device() const { return arena + scratch + resident; }
};

struct OpTime {
  OpId op = 0;
  Queue queue = Queue::Compute;
  double start = 0;  ///< From the start of the step.
  double seconds = 0;
};

struct StepOptions {
  bool poisons = false;  ///< Fills freed memory with NaNs, so that a read of it shows.
  std::vector<OpTime>* times = nullptr;
  std::function<void(OpId)> after_each_op;  ///< May read the op's results. It makes the step slow.
};

class Executor {
 public:
  /// Throws, before it allocates anything, if it would need more than `memory_limit`.
  Executor(const Program& program, Executable executable, std::unique_ptr<Backend> backend,
           std::optional<std::int64_t> memory_limit = std::nullopt);

  [[nodiscard]] const Executable& executable() const { return executable_; }
  [[nodiscard]] const Footprint& footprint() const { return footprint_; }
  [[nodiscard]] std::string device() const { return backend_->description(); }

  /// `tensor` has the view's type.
  void write(const View& view, const Tensor& tensor);
  [[nodiscard]] Tensor read(const View& view) const;

  /// A program that was compiled for several ranks needs them. They must outlive the machine.
  void connect(Ranks& ranks) { ranks_ = &backend_->reach(ranks); }

  /// Returns how many bytes it handed to collectives.
  std::int64_t step(const StepOptions& options = {});

 private:
  [[nodiscard]] std::byte* address_of(BufferId buffer) const;
  [[nodiscard]] std::size_t bytes_in(BufferId buffer) const {
    return static_cast<std::size_t>(executable_.buffers[buffer].bytes);
  }
  void exchange(const kernels::Collective& collective, const std::vector<View>& views);
  void use_stack(const kernels::Stack& stack, const View& view);
  void issue(const Command& command, const StepOptions& options);

  using Cursor = std::vector<Command>::const_iterator;
  Cursor after(Cursor command);

  const Program& program_;
  Executable executable_;
  std::unique_ptr<Backend>
      backend_;  ///< It is destroyed first, as its queues may still refer to the kernels.
  Ranks* ranks_ = nullptr;
  std::int64_t bytes_sent_ = 0;
  std::int64_t loop_turns_ = 0;
  std::map<std::uint32_t, std::vector<std::string>> stacks_;
  Footprint footprint_;
  std::array<std::byte*, 4> regions_{};
};

}  // namespace graphopt::runtime
