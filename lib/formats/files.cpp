#include "formats/files.hpp"

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <system_error>

#include <sys/stat.h>
#include <unistd.h>

#include "ir/error.hpp"
#include "ir/text.hpp"

namespace graphopt {
namespace {

namespace fs = std::filesystem;

struct Close {
  void operator()(std::FILE* file) const { static_cast<void>(std::fclose(file)); }
};
using File = std::unique_ptr<std::FILE, Close>;

std::error_code last_error() { return {errno, std::generic_category()}; }

std::error_code write_all(std::FILE* file, const Source& text) {
  if (file == nullptr) return last_error();
  std::error_code error;
  text([&](std::string_view part) {
    if (!error && !part.empty() && std::fwrite(part.data(), 1, part.size(), file) != part.size())
      error = last_error();
  });
  return error || std::fflush(file) == 0 ? error : last_error();
}

/// Removes the draft, if it is still there, at its own end or when an interrupt ends the process.
class DraftGuard {
 public:
  explicit DraftGuard(std::string path) : path_(std::move(path)) {
    present = path_.c_str();
    for (std::size_t i = 0; i < kSignals.size(); ++i) {
      before_.at(i) = std::signal(kSignals.at(i), remove_and_end);
      if (before_.at(i) != SIG_DFL) static_cast<void>(std::signal(kSignals.at(i), before_.at(i)));
    }
  }
  DraftGuard(const DraftGuard&) = delete;
  DraftGuard& operator=(const DraftGuard&) = delete;

  ~DraftGuard() {
    unlink(path_.c_str());
    for (std::size_t i = 0; i < kSignals.size(); ++i)
      static_cast<void>(std::signal(kSignals.at(i), before_.at(i)));
  }

 private:
  static constexpr std::array kSignals{SIGINT, SIGTERM, SIGHUP};
  static inline std::atomic<const char*> present = nullptr;

  static void remove_and_end(int signal) {
    unlink(present);
    static_cast<void>(std::signal(signal, SIG_DFL));
    static_cast<void>(std::raise(signal));
  }

  std::string path_;
  std::array<void (*)(int), kSignals.size()> before_{};
};

// Renaming within a folder is atomic, so a reader sees the old file or the new one.
std::error_code replace(const fs::path& path, const Source& text) {
  std::error_code error;
  const fs::path target = fs::weakly_canonical(path, error);  // writes through a symbolic link
  if (error) return error;
  const fs::path draft = fmt::format("{}.{}.tmp", target.string(), getpid());
  const DraftGuard guard(draft.string());
  const File file(std::fopen(draft.c_str(), "wb"));
  error = write_all(file.get(), text);
  if (!error && fsync(fileno(file.get())) != 0) error = last_error();
  std::error_code ignored;
  if (const auto old = fs::status(target, ignored); fs::exists(old))
    fs::permissions(draft, old.permissions(), ignored);
  if (!error) fs::rename(draft, target, error);
  return error;
}

}  // namespace

std::string read_file(const std::string& path, std::size_t most_bytes) {
  const File opened(path == "-" ? nullptr : std::fopen(path.c_str(), "rb"));
  std::FILE* file = path == "-" ? stdin : opened.get();
  std::string text;
  if (file != nullptr) {
    const auto require_room = [&](std::size_t size) {
      if (size > most_bytes)
        fail("{}: it is larger than the limit of {}", path,
             format_bytes(static_cast<std::int64_t>(most_bytes)));
    };
    if (struct stat status{}; fstat(fileno(file), &status) == 0 && S_ISREG(status.st_mode)) {
      require_room(static_cast<std::size_t>(status.st_size));
      text.reserve(static_cast<std::size_t>(status.st_size));
    }
    std::array<char, 1 << 16> block{};
    while (const std::size_t size = std::fread(block.data(), 1, block.size(), file)) {
      require_room(text.size() + size);
      text.append(block.data(), size);
    }
  }
  if (file == nullptr || std::ferror(file) != 0) fail("{}: cannot read it: {}", path, last_error().message());
  return text;
}

void write_file(const std::string& path, std::string_view text) {
  write_file(path, [&](const Sink& sink) { sink(text); });
}

void write_file(const std::string& path, const Source& text) {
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
