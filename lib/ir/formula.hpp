#pragma once

// The formula of a dynamic dimension: sums and differences of products of names and whole numbers.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace graphopt {

using Bindings = std::map<std::string, std::int64_t, std::less<>>;

/// Throws if the formula is malformed.
std::vector<std::string> symbols_in(std::string_view formula);

/// Nothing if a name is unbound. Throws if the result is negative or overflows.
std::optional<std::int64_t> evaluate(std::string_view formula, const Bindings& bindings);

}  // namespace graphopt
