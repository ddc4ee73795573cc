#include "formats/files.hpp"

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <span>
#include <system_error>

#include <sys/stat.h>
#include <unistd.h>

#include "support/error.hpp"
#include "support/text.hpp"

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
  explicit DraftGuard(std::string path) : path_(std::move(path)), outer_(innermost.exchange(this)) {
    for (std::size_t i = 0; i < kSignals.size(); ++i) {
      before_.at(i) = std::signal(kSignals.at(i), remove_and_end);
      if (before_.at(i) != SIG_DFL) static_cast<void>(std::signal(kSignals.at(i), before_.at(i)));
    }
  }
  DraftGuard(const DraftGuard&) = delete;
  DraftGuard& operator=(const DraftGuard&) = delete;

  ~DraftGuard() {
    unlink(path_.c_str());
    innermost = outer_;
    for (std::size_t i = 0; i < kSignals.size(); ++i)
      static_cast<void>(std::signal(kSignals.at(i), before_.at(i)));
  }

 private:
  static constexpr std::array kSignals{SIGINT, SIGTERM, SIGHUP};
  static inline std::atomic<const DraftGuard*> innermost = nullptr;

  static void remove_and_end(int signal) {
    for (const DraftGuard* guard = innermost; guard != nullptr; guard = guard->outer_)
      unlink(guard->path_.c_str());
    static_cast<void>(std::signal(signal, SIG_DFL));
    static_cast<void>(std::raise(signal));
  }

  std::string path_;
  const DraftGuard* outer_;
  std::array<void (*)(int), kSignals.size()> before_{};
};

void require_written(const std::string& path, std::error_code error) {
  if (error) fail("{}: cannot write it: {}", path == "-" ? "standard output" : path, error.message());
}

/// Through a symbolic link, if it is one.
fs::path target_of(const std::string& path) {
  std::error_code error;
  fs::path target = fs::weakly_canonical(fs::absolute(path, error), error);
  require_written(path, error);
  return target;
}

// Renaming within a folder is atomic, so a reader sees the old file or the new one. Each draft waits for
// those of the files after it.
void write_in_turn(std::span<const FileToWrite> files) {
  if (files.empty()) return;
  const auto& [path, text] = files.front();
  if (is_stream(path)) {
    const File opened(is_standard_output(path) ? nullptr : std::fopen(path.c_str(), "wb"));
    require_written(path, write_all(is_standard_output(path) ? stdout : opened.get(), text));
    return write_in_turn(files.subspan(1));
  }
  const fs::path target = target_of(path);
  const fs::path draft = fmt::format("{}.{}.tmp", target.string(), getpid());
  const DraftGuard guard(draft.string());
  const File file(std::fopen(draft.c_str(), "wb"));
  require_written(path, write_all(file.get(), text));
  if (fsync(fileno(file.get())) != 0) require_written(path, last_error());
  std::error_code error;
  if (const auto old = fs::status(target, error); fs::exists(old))
    fs::permissions(draft, old.permissions(), error);
  write_in_turn(files.subspan(1));
  fs::rename(draft, target, error);
  require_written(path, error);
}

}  // namespace

std::string read_file(const std::string& path, std::size_t most_bytes) {
  const File opened(path == "-" ? nullptr : std::fopen(path.c_str(), "rb"));
  std::FILE* file = path == "-" ? stdin : opened.get();
  std::string text;
  if (file != nullptr) {
    const auto require_room = [&](std::size_t size) {
      if (size > most_bytes)
        fail("{}: the file is larger than the limit of {}", path,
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

void write_file(const std::string& path, const Source& text) { write_files({{path, text}}); }

void write_files(const std::vector<FileToWrite>& files) { write_in_turn(files); }

void require_writable(const std::string& path) {
  if (is_stream(path)) return;
  const fs::path target = target_of(path);
  if (std::error_code ignored; fs::is_directory(target, ignored))
    require_written(path, std::make_error_code(std::errc::is_a_directory));
  if (access((target.parent_path() / ".").c_str(), W_OK) != 0) require_written(path, last_error());
}

bool is_standard_output(const std::string& path) {
  return path == "-" || path == "/dev/stdout" || path == "/dev/fd/1";
}

bool is_stream(const std::string& path) {
  std::error_code ignored;
  return is_standard_output(path) || fs::is_other(fs::status(path, ignored));
}

}  // namespace graphopt
