#pragma once

// The standard library's logarithms and distributions differ between machines, and plans must not.

#include <bit>
#include <cstdint>

namespace graphopt::plan {

/// 2^x for x up to 1000, to about four digits.
inline double power_of_two(double x) {
  if (x < -60) return 0;
  const auto whole = static_cast<std::int64_t>(x + 64) - 64;
  const double part = x - static_cast<double>(whole);
  const auto scale = std::bit_cast<double>(static_cast<std::uint64_t>(whole + 1023) << 52);
  return scale * (1 + part * (0.695976 + part * (0.224940 + part * 0.079084)));
}

/// log2(x) for positive x, to about six digits.
inline double log_two(double x) {
  const auto bits = std::bit_cast<std::uint64_t>(x);
  const auto mantissa = std::bit_cast<double>((bits << 12 >> 12) | std::uint64_t{1023} << 52);
  const double t = (mantissa - 1) / (mantissa + 1);
  const double square = t * t;
  const double series = 1 + square * (1.0 / 3 + square * (0.2 + square * (1.0 / 7 + square * 0.122)));
  return static_cast<double>(bits >> 52) - 1023 + 2.8853900817779268 * t * series;
}

/// SplitMix64.
class Random {
 public:
  explicit Random(std::uint64_t seed) : state_(seed * 0xd1342543de82ef95) {}

  std::uint32_t next() {
    std::uint64_t mixed = state_ += 0x9e3779b97f4a7c15;
    mixed = (mixed ^ (mixed >> 30)) * 0xbf58476d1ce4e5b9;
    return static_cast<std::uint32_t>((mixed ^ (mixed >> 27)) * 0x94d049bb133111eb >> 32);
  }
  std::uint32_t below(std::size_t limit) {
    return static_cast<std::uint32_t>(next() * std::uint64_t{limit} >> 32);
  }
  bool percent(std::uint32_t chance) { return below(100) < chance; }

  /// Between 0 and 1, and neither.
  double fraction() { return (next() + 0.5) * 0x1p-32; }

  template <typename Range>
  auto one_of(const Range& range) {
    return range[below(range.size())];
  }

 private:
  std::uint64_t state_;
};

}  // namespace graphopt::plan
