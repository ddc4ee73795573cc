#pragma once

#include <string>
#include <vector>

#include "tools/graphopt/commands.hpp"

namespace graphopt::cli {

struct FileUse {
  std::string role;  ///< As the user knows it: `IN`, `--report`.
  std::string path;
  bool is_written = false;
};

/// The files that the arguments name. `has_out` says that the second is written.
std::vector<FileUse> file_uses(const Arguments& arguments, bool has_out);

/// Throws if a file cannot be written, or if writing it would spoil another use of it. It is called before
/// the work, so that none is wasted and nothing is half done.
void check_file_uses(const std::vector<FileUse>& uses);

/// To standard output, or to standard error if a file goes there.
void print_report(const std::vector<FileUse>& uses, std::string_view report);

}  // namespace graphopt::cli
