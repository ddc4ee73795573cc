#include "tools/graphopt/file_uses.hpp"

#include <filesystem>
#include <iostream>

#include "formats/files.hpp"
#include "support/error.hpp"

namespace graphopt::cli {
namespace {

namespace fs = std::filesystem;

/// Whether `writer` is meant to replace what `reader` reads.
bool may_replace(const FileUse& writer, const FileUse& reader) {
  return (writer.role == "OUT" && reader.role == "IN") ||
         (writer.role == "--save" && reader.role == "--inputs");
}

bool spoils(const FileUse& writer, const FileUse& other) {
  if (is_standard_output(writer.path)) return other.is_written && is_standard_output(other.path);
  std::error_code ignored;
  const auto resolved = [&](const std::string& path) {
    return fs::weakly_canonical(fs::absolute(path, ignored), ignored);
  };
  return other.path != "-" && !is_stream(writer.path) && !may_replace(writer, other) &&
         resolved(writer.path) == resolved(other.path);
}

}  // namespace

std::vector<FileUse> file_uses(const Arguments& arguments, bool has_out) {
  const std::vector<std::string>& files = arguments.files;
  const RunArguments& run = arguments.run;
  std::vector<FileUse> uses{{files.size() == 2 && !has_out ? "A" : "IN", files[0]},
                            {"--profile", arguments.profile},
                            {"--report", arguments.report, true},
                            {"--save", run.save, true},
                            {"--trace", run.trace, true},
                            {"--write-profile", run.write_profile, true}};
  if (files.size() == 2) uses.push_back({has_out ? "OUT" : "B", files[1], has_out});
  for (const std::string& file : run.inputs) uses.push_back({"--inputs", file});
  for (const std::string& file : run.expect) uses.push_back({"--expect", file});
  std::erase_if(uses, [](const FileUse& use) { return use.path.empty(); });
  return uses;
}

void check_file_uses(const std::vector<FileUse>& uses) {
  for (const FileUse& writer : uses) {
    if (!writer.is_written) continue;
    require_writable(writer.path);
    for (const FileUse& other : uses) {
      if (&other != &writer && spoils(writer, other))
        fail("{}: the file is both {} and {}; each needs a file of its own",
             is_standard_output(writer.path) ? "standard output" : writer.path, other.role, writer.role);
    }
  }
}

void print_report(const std::vector<FileUse>& uses, std::string_view report) {
  if (std::ranges::any_of(
          uses, [](const FileUse& use) { return use.is_written && is_standard_output(use.path); })) {
    std::cerr << report;
  } else {
    write_file("-", report);
  }
}

}  // namespace graphopt::cli
