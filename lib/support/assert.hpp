#pragma once

#include <stdexcept>
#include <string>

namespace graphopt {

/// A broken invariant: a bug in graphopt, never the input's fault.
class InternalError : public std::logic_error {
 public:
  explicit InternalError(const std::string& message) : logic_error("internal error: " + message) {}
};

inline void assert_invariant(bool holds, const char* condition, const char* function) {
  if (!holds) throw InternalError(std::string(function) + " expected " + condition);
}

}  // namespace graphopt

/// Checks an invariant in every build. Bad input is reported with `fail`, not with this.
#define GRAPHOPT_ASSERT(...) \
  ::graphopt::assert_invariant(static_cast<bool>(__VA_ARGS__), #__VA_ARGS__, __func__)
