#pragma once

// graphopt's own format; docs/formats.md describes it.

#include "formats/files.hpp"
#include "formats/op_list.hpp"

namespace graphopt {

inline constexpr std::int64_t kGraphoptJsonVersion = 1;

Program read_graphopt_json(OpList& file);
void write_graphopt_json(const Program& program, const Sink& sink);

}  // namespace graphopt
