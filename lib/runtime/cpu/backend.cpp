// The CPU as a device. Its queues are threads, so copies really do run beside kernels.

#include "runtime/backend.hpp"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <utility>

#include <omp.h>
#include <sys/mman.h>

#include "runtime/cpu/kernels.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace graphopt::runtime {
namespace cpu {
namespace {

using Clock = std::chrono::steady_clock;
using cpu::run;

template <typename Parameters>
void run_items(const Parameters& parameters, const View* views, Index begin, Index end) {
  for (Index item = begin; item < end; ++item) run_item(parameters, views, item);
}

GRAPHOPT_VECTORIZED void run_items(const kernels::Sequence& sequence, const View* views, Index begin,
                                   Index end) {
  run_items<kernels::Sequence>(sequence, views, begin, end);
}

template <typename Parameters>
void run(const Parameters& parameters, const std::vector<View>& views) {
  const Index count = count_of(parameters, views.data());
  const Index chunk = std::max<Index>(1, 16384 * count / std::max<Index>(1, views[0].elements()));
  for_each_task(divide_up(count, chunk), [&](Index task) {
    run_items(parameters, views.data(), task * chunk, std::min(count, (task + 1) * chunk));
  });
}

void run(const kernels::TopK& /*top_k*/, const std::vector<View>& views) {
  const float* vector = floats_of(views[1]);
  std::vector<std::uint64_t> ranked(static_cast<std::size_t>(views[1].dims[0]));
  for (std::size_t i = 0; i < ranked.size(); ++i)
    ranked[i] = std::uint64_t{~kernels::rank_key(vector[i])} << 32 | i;
  const Index k = std::clamp<Index>(kernels::load<Index>(views[2], views[2].offset), 1, views[0].dims[0]);
  std::nth_element(ranked.begin(), ranked.begin() + k - 1, ranked.end());
  std::sort(ranked.begin(), ranked.begin() + k);
  for (Index i = 0; i < views[0].dims[0]; ++i)
    kernels::store(views[0], views[0].locate(i),
                   static_cast<Index>(ranked[static_cast<std::size_t>(i < k ? i : 0)] & 0xffffffffU));
}

class Worker {
 public:
  explicit Worker(int delay_microseconds) : delay_(delay_microseconds) {}
  ~Worker() { add(nullptr); }

  void add(std::function<void()> task) {
    const std::scoped_lock lock(mutex_);
    tasks_.push_back(std::move(task));
    if (tasks_.size() == 1) changed_.notify_all();
  }

  /// Returns the first exception that a task threw, if any did.
  std::exception_ptr finish() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return tasks_.empty(); });
    return std::exchange(failure_, nullptr);
  }

 private:
  void serve() {
    for (std::unique_lock lock(mutex_);;) {
      changed_.wait(lock, [&] { return !tasks_.empty(); });
      const std::function<void()>& task = tasks_.front();
      if (!task) return;
      lock.unlock();
      std::this_thread::sleep_for(delay_);
      try {
        task();
      } catch (const std::exception&) {
        failure_ = failure_ ? failure_ : std::current_exception();
      }
      lock.lock();
      tasks_.pop_front();
      if (tasks_.empty()) changed_.notify_all();
    }
  }

  std::chrono::microseconds delay_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> tasks_;  ///< The first is running.
  std::exception_ptr failure_;
  std::jthread thread_{[this] { serve(); }};
};

// Under a limit on address space, threads may take half of what is left. OpenMP would end the process if it
// could not start one.
int start_threads() {
  constexpr std::size_t kStackAndHeapBytes = std::size_t{72} << 20;
  int wanted = omp_get_max_threads();
  while (wanted > 1 &&
         !has_address_space(2 * static_cast<std::size_t>(wanted) * (kStackAndHeapBytes + kBlasBufferBytes)))
    wanted /= 2;
  omp_set_num_threads(wanted);
  int count = 0;
#pragma omp parallel reduction(+ : count)
  ++count;
  return count;
}

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(Delays delays)
      : compute_(delays.compute_microseconds), copies_(delays.copy_microseconds) {
    // Asked on the thread that will use them, so that no second team of threads is made.
    compute_.add([this] { threads_ = start_threads(); });
    compute_.finish();
  }

  [[nodiscard]] std::string description() const override {
    return fmt::format("cpu ({})", count_of(threads_, "thread"));
  }

  std::size_t prepare(const kernels::Kernel& kernel) override {
    const auto* convolution = std::get_if<kernels::Convolution>(&kernel.parameters);
    if (convolution != nullptr || std::holds_alternative<kernels::Gemm>(kernel.parameters))
      load_blas(threads_);
    if (convolution != nullptr)
      return static_cast<std::size_t>(threads_) * workspace_for(*convolution, kernel.views);
    return std::holds_alternative<kernels::TopK>(kernel.parameters)
               ? sizeof(std::uint64_t) * static_cast<std::size_t>(kernel.views[1].dims[0])
               : 0;
  }

  std::byte* allocate(std::size_t bytes, bool /*on_host*/) override {
    void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return nullptr;  // NOLINT(performance-no-int-to-ptr)
    madvise(memory, bytes, MADV_HUGEPAGE);
    memory_.emplace_back(memory, [bytes](void* start) { munmap(start, bytes); });
    return static_cast<std::byte*>(memory);
  }

  void upload(std::byte* to, const char* from, std::size_t bytes) override { std::memcpy(to, from, bytes); }
  void download(char* to, const std::byte* from, std::size_t bytes) override { std::memcpy(to, from, bytes); }

  void launch(const kernels::Kernel& kernel) override {
    compute_.add([&kernel] {
      std::visit(
          [&]<typename Parameters>(const Parameters& parameters) {
            if constexpr (!kernels::kIsForExecutor<Parameters>) run(parameters, kernel.views);
          },
          kernel.parameters);
    });
  }

  void fill(std::byte* to, std::byte value, std::size_t bytes) override {
    compute_.add([=] { std::fill_n(to, bytes, value); });
  }
  void copy(std::byte* to, const std::byte* from, std::size_t bytes) override {
    copies_.add([=] { std::memmove(to, from, bytes); });
  }

  void record(Queue queue, EventId id) override {
    Event& event = event_at(id);
    event.has_happened = false;
    worker(queue).add([&event] {
      event.time = Clock::now();
      event.has_happened = true;
      event.has_happened.notify_all();
    });
  }

  void wait(Queue queue, EventId id) override {
    worker(queue).add([&event = event_at(id)] { event.has_happened.wait(false); });
  }

  void finish() override {
    copies_.finish();
    if (const std::exception_ptr failure = compute_.finish()) std::rethrow_exception(failure);
  }

  [[nodiscard]] double seconds_between(EventId first, EventId second) const override {
    return std::chrono::duration<double>(events_[second].time - events_[first].time).count();
  }

 private:
  struct Event {
    std::atomic<bool> has_happened = true;
    Clock::time_point time;
  };

  Event& event_at(EventId id) {
    while (events_.size() <= id) events_.emplace_back();
    return events_[id];
  }
  Worker& worker(Queue queue) { return queue == Queue::Compute ? compute_ : copies_; }

  std::vector<std::shared_ptr<void>> memory_;
  std::deque<Event> events_;
  int threads_ = 1;
  Worker compute_;  ///< Last, so that they end before what their tasks use.
  Worker copies_;
};

}  // namespace

bool has_address_space(std::size_t bytes) {
  void* probe = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return probe != MAP_FAILED && munmap(probe, bytes) == 0;  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace cpu

std::unique_ptr<Backend> make_cpu_backend(Delays delays) {
  try {
    return std::make_unique<cpu::CpuBackend>(delays);
  } catch (const std::system_error& error) {
    cannot_run("this process's limits leave too little memory, or too few processes, for a thread: {}",
               error.what());
  }
}

}  // namespace graphopt::runtime
