#pragma once

#include <string>
#include <string_view>

#include "formats/files.hpp"
#include "ir/program.hpp"

namespace graphopt {

inline constexpr std::size_t kMostProgramBytes = std::size_t{2} << 30;

/// Reads either format. The program has only the facts that its file declares; see `prepare`.
Program read_program(std::string file);

/// Writes a program in the format that it was read from.
void write_program(const Program& program, const Sink& sink);
std::string write_program(const Program& program);
void save_program(const std::string& path, const Program& program);

}  // namespace graphopt
