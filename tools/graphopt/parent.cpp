#include "tools/graphopt/parent.hpp"

#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <thread>

#include <unistd.h>

#include "support/text.hpp"
#include "tools/graphopt/commands.hpp"

namespace graphopt::cli {

// A parent that has died and is not yet reaped still takes signals, but its children have another parent. The
// signal is for one that started this process through a wrapper.
void end_with_parent() {
  const char* text = std::getenv("GRAPHOPT_PARENT");  // NOLINT(concurrency-mt-unsafe): there is one thread
  const auto named = static_cast<pid_t>(parse_integer(text == nullptr ? "" : text).value_or(0));
  if (named <= 0) return;
  std::thread([named, parent = getppid()] {
    while (getppid() == parent && (kill(named, 0) == 0 || errno != ESRCH))
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
    std::_Exit(static_cast<int>(Status::Undecided));
  }).detach();
}

}  // namespace graphopt::cli
