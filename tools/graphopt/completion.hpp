#pragma once

#include <map>
#include <string>
#include <vector>

namespace graphopt::cli {

/// A script for bash. `flags` has each command's, with rewriting under the empty name.
std::string completion_script(const std::map<std::string, std::vector<std::string>>& flags);

}  // namespace graphopt::cli
