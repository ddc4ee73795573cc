#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <future>
#include <thread>
#include <vector>

namespace graphopt {

/// Calls `work(0)` to `work(count - 1)` on several threads. Each call must write only its own results, so
/// that the number of threads changes nothing.
template <typename Work>
void for_each_in_parallel(std::size_t count, const Work& work) {
  std::atomic<std::size_t> next = 0;
  const auto drain = [&] {
    for (std::size_t i = next++; i < count; i = next++) work(i);
  };
  std::vector<std::future<void>> helpers;
  for (std::size_t i = 1; i < std::min<std::size_t>(count, std::thread::hardware_concurrency()); ++i)
    helpers.push_back(std::async(std::launch::async | std::launch::deferred, drain));
  drain();
  for (std::future<void>& helper : helpers) helper.get();
}

}  // namespace graphopt
