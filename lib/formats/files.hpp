#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace graphopt {

/// `-` is standard input.
std::string read_file(const std::string& path, std::size_t most_bytes = std::string::npos);

/// Writes the whole text or leaves the old file as it was. `-` is standard output.
void write_file(const std::string& path, std::string_view text);

/// Takes a text in parts.
using Sink = std::function<void(std::string_view)>;
using Source = std::function<void(const Sink&)>;
void write_file(const std::string& path, const Source& text);

struct FileToWrite {
  std::string path;
  Source text;
};

/// Replaces none of the files until all are whole.
void write_files(const std::vector<FileToWrite>& files);

/// Throws what writing would, as far as that can be told beforehand.
void require_writable(const std::string& path);

bool is_standard_output(const std::string& path);

/// Standard output, a pipe or a device, which is written to and never replaced.
bool is_stream(const std::string& path);

}  // namespace graphopt
