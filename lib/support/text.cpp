#include "support/text.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <tuple>

#include <fmt/ranges.h>
#include <fnmatch.h>

namespace graphopt {
namespace {

template <typename Number>
std::optional<Number> parse_number(std::string_view text) {
  Number number{};
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, number);
  if (error != std::errc() || stop != end) return std::nullopt;
  return number;
}

/// Swapping two neighbours counts as one edit.
std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::vector<std::size_t>> edits(a.size() + 1, std::vector<std::size_t>(b.size() + 1));
  for (std::size_t i = 0; i <= a.size(); ++i) {
    for (std::size_t j = 0; j <= b.size(); ++j) {
      edits[i][j] = i == 0 || j == 0 ? i + j
                                     : std::min({edits[i - 1][j] + 1, edits[i][j - 1] + 1,
                                                 edits[i - 1][j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
        edits[i][j] = std::min(edits[i][j], edits[i - 2][j - 2] + 1);
    }
  }
  return edits[a.size()][b.size()];
}

}  // namespace

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  if (text.empty()) return parts;
  for (std::size_t start = 0;;) {
    const std::size_t stop = text.find(separator, start);
    parts.push_back(text.substr(start, stop - start));
    if (stop == std::string_view::npos) return parts;
    start = stop + 1;
  }
}

std::string_view trim(std::string_view text, std::string_view characters) {
  const std::size_t first = text.find_first_not_of(characters);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(characters) - first + 1);
}

std::string join(const std::vector<std::string>& parts, std::string_view separator) {
  return fmt::to_string(fmt::join(parts, separator));
}

std::string join_some(const std::vector<std::string>& parts, std::size_t most) {
  if (parts.size() <= most) return join(parts);
  return fmt::format("{} and {} more", fmt::join(parts.data(), parts.data() + most, ", "),
                     parts.size() - most);
}

std::optional<std::int64_t> parse_integer(std::string_view text) { return parse_number<std::int64_t>(text); }

std::optional<double> parse_real(std::string_view text) {
  const auto number = parse_number<double>(text);
  return number && std::isfinite(*number) ? number : std::nullopt;
}

bool glob_matches(const std::string& glob, const std::string& text) {
  return glob == text || fnmatch(glob.c_str(), text.c_str(), 0) == 0;
}

std::string three_digits(double number) {
  const double size = std::abs(number);
  return fmt::format("{:.{}f}", number, size < 9.995 ? 2 : (size < 99.95 ? 1 : 0));
}

std::string format_bytes(std::int64_t bytes) {
  if (std::abs(bytes) < 1024) return fmt::format("{} B", bytes);
  constexpr std::array kUnits{"KiB", "MiB", "GiB", "TiB", "PiB"};
  double scaled = static_cast<double>(bytes) / 1024;
  std::size_t unit = 0;
  for (; std::abs(scaled) >= 1024 && unit + 1 < kUnits.size(); ++unit) scaled /= 1024;
  return fmt::format("{} {}", three_digits(scaled), kUnits.at(unit));
}

std::string format_seconds(double seconds) {
  if (seconds >= 1) return three_digits(seconds) + " s";
  if (seconds >= 1e-3) return three_digits(seconds * 1e3) + " ms";
  return three_digits(seconds * 1e6) + " us";
}

std::string printable(std::string_view text) {
  const std::size_t first = std::min(text.find_first_not_of(' '), text.size());
  const bool is_command = text.substr(first).starts_with("::") || text.substr(first).starts_with("##");
  std::string plain;
  plain.reserve(text.size());
  for (std::size_t i = 0; i < text.size(); ++i) {
    const std::string_view rest = text.substr(i);
    const auto code = static_cast<unsigned char>(rest[0]);
    const bool is_c1 =
        code == 0xc2 && rest.size() > 1 && (static_cast<unsigned char>(rest[1]) & 0xe0) == 0x80;
    if (rest.starts_with("\u2028") || rest.starts_with("\u2029")) {  // Unicode's own line breaks
      plain += rest.starts_with("\u2028") ? "\\u2028" : "\\u2029";
      i += 2;
    } else if (is_c1 || code == 0x7f || code < ' ' || (is_command && i == first)) {
      plain += fmt::format("\\x{:02x}", static_cast<unsigned char>(text[is_c1 ? ++i : i]));
    } else {
      plain += text[i];
    }
  }
  return plain;
}

std::string suggestion(std::string_view typed, const std::vector<std::string>& names) {
  constexpr std::size_t kLongest = 200;
  const auto initials_of = [](const std::string& name) {
    std::string initials;
    for (std::size_t i = 0; i < name.size(); ++i)
      if (i == 0 || name[i - 1] == '_' || name[i - 1] == '-') initials += name[i];
    return initials;
  };
  if (const auto meant = std::ranges::find(names, typed, initials_of);
      typed.size() > 1 && meant != names.end())
    return fmt::format("; did you mean '{}'?", *meant);
  std::size_t least = std::clamp<std::size_t>(typed.size() / 3, 1, 4) + 1;
  const std::string* nearest = nullptr;
  for (const std::string& name : names) {
    if (typed.size() > kLongest ||
        std::max(name.size(), typed.size()) - std::min(name.size(), typed.size()) >= least)
      continue;
    if (const std::size_t distance = edit_distance(typed, name); distance < least)
      std::tie(least, nearest) = std::pair(distance, &name);
  }
  return nearest == nullptr ? "" : fmt::format("; did you mean '{}'?", *nearest);
}

std::string count_of(std::size_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

}  // namespace graphopt
