#pragma once

#include <string_view>

#include "ir/profile.hpp"

namespace graphopt {

/// A file of measured op times; docs/formats.md describes it.
Profile read_profile(std::string_view text);

}  // namespace graphopt
