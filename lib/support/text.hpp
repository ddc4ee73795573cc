#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <fmt/format.h>

namespace graphopt {

/// The parts between separators, empty ones included. Empty text has no parts.
std::vector<std::string_view> split(std::string_view text, char separator);
std::string_view trim(std::string_view text, std::string_view characters = " \t\r\n");
std::string join(const std::vector<std::string>& parts, std::string_view separator = ", ");

/// "a, b, c and 4 more".
std::string join_some(const std::vector<std::string>& parts, std::size_t most = 5);

/// The number that the whole of `text` spells, if it spells one.
std::optional<std::int64_t> parse_integer(std::string_view text);
std::optional<double> parse_real(std::string_view text);

/// Shell-style matching, in which `*` matches separators too.
bool glob_matches(const std::string& glob, const std::string& text);

std::string format_bytes(std::int64_t bytes);
std::string format_seconds(double seconds);

/// `1.23`, `12.3` or `123`. A larger number keeps all its whole digits.
std::string three_digits(double number);

/// With control characters spelt out, so that a name from a file cannot break a line or drive the terminal.
/// So is a leading `::` or `##`, which CI runners take for a command.
std::string printable(std::string_view text);

/// One printable line of a report, with its line break. Every line that quotes a name is made with this.
template <typename... Args>
std::string line_of(fmt::format_string<Args...> format, Args&&... args) {
  return printable(fmt::format(format, std::forward<Args>(args)...)) + '\n';
}

/// "; did you mean 'x'?" for the nearest of `names`, if one is near, and otherwise nothing.
std::string suggestion(std::string_view typed, const std::vector<std::string>& names);

/// "1 op", "2 ops".
std::string count_of(std::size_t count, std::string_view noun);

}  // namespace graphopt
