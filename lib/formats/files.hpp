#pragma once

#include <functional>
#include <string>
#include <string_view>

namespace graphopt {

/// `-` is standard input.
std::string read_file(const std::string& path, std::size_t most_bytes = std::string::npos);

/// Writes the whole text or leaves the old file as it was. `-` is standard output.
void write_file(const std::string& path, std::string_view text);

/// Takes a text in parts.
using Sink = std::function<void(std::string_view)>;
using Source = std::function<void(const Sink&)>;
void write_file(const std::string& path, const Source& text);

}  // namespace graphopt
