#pragma once

#include <cstdint>
#include <limits>

namespace graphopt {

using OpId = std::uint32_t;     ///< A position in `Program::ops`.
using ValueId = std::uint32_t;  ///< A position in `Program::values`; rewrites never change it.
using TypeId = std::uint32_t;
using Slot = std::uint32_t;  ///< A position among one op's operands or results.

/// The absent id of any kind. It sorts last, so as a position it also means "never".
inline constexpr std::uint32_t kNone = std::numeric_limits<std::uint32_t>::max();

/// Ops `begin` up to, not including, `end`.
struct OpRange {
  OpId begin = 0;
  OpId end = 0;
  bool operator==(const OpRange&) const = default;
};

}  // namespace graphopt
