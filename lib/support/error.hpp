#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include <fmt/format.h>

namespace graphopt {

/// Bad input or usage, or a request that cannot be met. The message names the place and the cause.
class Error : public std::runtime_error {
 public:
  enum class Cause : std::uint8_t { BadInput, BudgetNotMet, CannotRun };

  /// The message is shown on one line, and each of `items` on a line below it.
  explicit Error(const std::string& message, Cause cause = Cause::BadInput,
                 std::vector<std::string> items = {})
      : runtime_error(message), cause_(cause), items_(std::move(items)) {}
  [[nodiscard]] Cause cause() const { return cause_; }
  [[nodiscard]] const std::vector<std::string>& items() const { return items_; }

 private:
  Cause cause_;
  std::vector<std::string> items_;
};

template <typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Error(fmt::format(message, std::forward<Args>(args)...));
}

/// For what is valid, but has no kernel or no device here.
template <typename... Args>
[[noreturn]] void cannot_run(fmt::format_string<Args...> message, Args&&... args) {
  throw Error(fmt::format(message, std::forward<Args>(args)...), Error::Cause::CannotRun);
}

/// Runs `work`, and puts `place` in front of the message of any Error that it throws.
template <typename Work>
auto within(const std::string& place, const Work& work) {
  try {
    return work();
  } catch (const Error& error) {
    throw Error(fmt::format("{}: {}", place, error.what()), error.cause(), error.items());
  }
}

}  // namespace graphopt
