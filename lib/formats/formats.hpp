#pragma once

#include <string>
#include <string_view>

#include "formats/files.hpp"
#include "ir/program.hpp"

namespace graphopt {

inline constexpr std::size_t kMostProgramBytes = std::size_t{2} << 30;

/// Reads either format. The program has only the facts that its file declares; see `prepare`.
Program read_program(std::string file);

/// By input: what its file says of it beyond its name, type and kind, such as its contents or its place in
/// the model. The values are JSON.
using InputKeys = std::map<std::string, std::string>;
std::map<std::string, InputKeys> read_input_keys(const Program& program);

/// Writes a program in the format that it was read from.
void write_program(const Program& program, const Sink& sink);
std::string write_program(const Program& program);
void save_program(const std::string& path, const Program& program);

}  // namespace graphopt
