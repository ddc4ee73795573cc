#pragma once

#include <string>
#include <string_view>

namespace graphopt {

/// `-` is standard input.
std::string read_file(const std::string& path, std::size_t most_bytes = std::string::npos);

/// Writes the whole text or leaves the old file as it was. `-` is standard output.
void write_file(const std::string& path, std::string_view text);

}  // namespace graphopt
