#include "formats/files.hpp"

#include <array>
#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <system_error>

#include <unistd.h>

#include "ir/error.hpp"

namespace graphopt {
namespace {

namespace fs = std::filesystem;

struct Close {
  void operator()(std::FILE* file) const { static_cast<void>(std::fclose(file)); }
};
using File = std::unique_ptr<std::FILE, Close>;

std::error_code last_error() { return {errno, std::generic_category()}; }

std::error_code write_all(std::FILE* file, std::string_view text) {
  const bool written = file != nullptr && std::fwrite(text.data(), 1, text.size(), file) == text.size() &&
                       std::fflush(file) == 0;
  return written ? std::error_code() : last_error();
}

// Renaming within a folder is atomic, so a reader sees the old file or the new one.
std::error_code replace(const fs::path& path, std::string_view text) {
  std::error_code error;
  const fs::path target = fs::weakly_canonical(path, error);  // writes through a symbolic link
  if (error) return error;
  const fs::path draft = fmt::format("{}.{}.tmp", target.string(), getpid());
  const File file(std::fopen(draft.c_str(), "wb"));
  error = write_all(file.get(), text);
  if (!error && fsync(fileno(file.get())) != 0) error = last_error();
  std::error_code ignored;
  if (const auto old = fs::status(target, ignored); fs::exists(old))
    fs::permissions(draft, old.permissions(), ignored);
  if (!error) fs::rename(draft, target, error);
  if (error) fs::remove(draft, ignored);
  return error;
}

}  // namespace

std::string read_file(const std::string& path) {
  const File opened(path == "-" ? nullptr : std::fopen(path.c_str(), "rb"));
  std::FILE* file = path == "-" ? stdin : opened.get();
  std::string text;
  if (file != nullptr) {
    std::array<char, 1 << 16> block{};
    while (const std::size_t size = std::fread(block.data(), 1, block.size(), file))
      text.append(block.data(), size);
  }
  if (file == nullptr || std::ferror(file) != 0) fail("{}: cannot read it: {}", path, last_error().message());
  return text;
}

void write_file(const std::string& path, std::string_view text) {
  std::error_code error;
  if (path == "-") {
    error = write_all(stdout, text);
  } else if (fs::is_other(fs::status(path, error))) {  // a device or a pipe must not be renamed over
    error = write_all(File(std::fopen(path.c_str(), "wb")).get(), text);
  } else {
    error = replace(path, text);
  }
  if (error) fail("{}: cannot write it: {}", path == "-" ? "standard output" : path, error.message());
}

}  // namespace graphopt
