#pragma once

// What the executor needs of a device. The executor decides which queue waits for what.

#include <memory>
#include <string>

#include "kernels/kernel.hpp"
#include "runtime/ranks.hpp"

namespace graphopt::runtime {

/// Each runs what it is given in order, and independently of the other and of the caller.
enum class Queue : std::uint8_t { Compute, Copy };
using EventId = std::uint32_t;

class Backend {
 public:
  virtual ~Backend() = default;

  [[nodiscard]] virtual std::string description() const = 0;

  /// Returns the bytes of workspace that `kernel` needs. It is called for each kernel before any is launched.
  virtual std::size_t prepare(const kernels::Kernel& kernel) = 0;

  /// Lives as long as the backend. Null if there is not that much.
  virtual std::byte* allocate(std::size_t bytes, bool on_host) = 0;

  // These two wait, and may be called only when the queues are empty.
  virtual void upload(std::byte* to, const char* from, std::size_t bytes) = 0;
  virtual void download(char* to, const std::byte* from, std::size_t bytes) = 0;

  /// On the compute queue. `kernel` must outlive the launch.
  virtual void launch(const kernels::Kernel& kernel) = 0;
  virtual void fill(std::byte* to, std::byte value, std::size_t bytes) = 0;

  /// On the copy queue, between the device and host memory from `allocate`.
  virtual void copy(std::byte* to, const std::byte* from, std::size_t bytes) = 0;

  /// Collectives on this device's memory, among the ranks of `hosts`.
  virtual Ranks& reach(Ranks& hosts) { return hosts; }

  virtual void record(Queue queue, EventId event) = 0;
  virtual void wait(Queue queue, EventId event) = 0;

  /// Waits until both queues are empty. Events can then be read, and recorded anew.
  virtual void finish() = 0;
  [[nodiscard]] virtual double seconds_between(EventId first, EventId second) const = 0;
};

/// Delays before each item of a queue, which tests use to bring out a missing wait.
struct Delays {
  int compute_microseconds = 0;
  int copy_microseconds = 0;
};
std::unique_ptr<Backend> make_cpu_backend(Delays delays = {});

/// `cpu`, `cuda`, or `auto`, which says in `choice` why it took the CPU if it did.
std::unique_ptr<Backend> open_backend(const std::string& name, std::string& choice);

}  // namespace graphopt::runtime

/// What the CUDA module exports. It throws std::runtime_error if there is no GPU.
extern "C" graphopt::runtime::Backend* graphopt_make_cuda_backend();
