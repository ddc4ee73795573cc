#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include <fmt/format.h>

namespace graphopt {

/// How near a search came to a budget that it missed.
struct Shortfall {
  std::int64_t lowest_peak = 0;
  std::string cause;  ///< Where that peak is, and what it is made of.
  std::optional<std::int64_t> allowance;
};

/// Bad input or usage, or a request that cannot be met. The message names the place and the cause.
class Error : public std::runtime_error {
 public:
  enum class Cause : std::uint8_t { BadInput, BudgetNotMet, CannotRun };

  /// The message is shown on one line, and each of `items` on a line below it.
  explicit Error(const std::string& message, Cause cause = Cause::BadInput,
                 std::vector<std::string> items = {})
      : runtime_error(message), cause_(cause), items_(std::move(items)) {}
  Error(const std::string& message, Shortfall shortfall)
      : runtime_error(message), cause_(Cause::BudgetNotMet), shortfall_(std::move(shortfall)) {}

  /// The same error, with `place` in front of its message.
  [[nodiscard]] Error at(const std::string& place) const {
    Error placed(fmt::format("{}: {}", place, what()), cause_, items_);
    placed.shortfall_ = shortfall_;
    placed.places_length_ = place.size() + 2 + places_length_;
    return placed;
  }

  /// The message without the places that `at` has added.
  [[nodiscard]] std::string reason() const { return what() + places_length_; }
  [[nodiscard]] const std::optional<Shortfall>& shortfall() const { return shortfall_; }
  [[nodiscard]] Cause cause() const { return cause_; }
  [[nodiscard]] const std::vector<std::string>& items() const { return items_; }

 private:
  Cause cause_;
  std::vector<std::string> items_;
  std::optional<Shortfall> shortfall_;
  std::size_t places_length_ = 0;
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
    throw error.at(place);
  }
}

}  // namespace graphopt
