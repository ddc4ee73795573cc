#pragma once

#include <string>
#include <string_view>

#include "ir/program.hpp"

namespace graphopt {

/// Reads either format. The program has only the facts that its file declares; see `prepare`.
Program read_program(std::string_view text);

/// Writes a program in the format that it was read from.
std::string write_program(const Program& program);

}  // namespace graphopt
