#pragma once

// graphopt's own format; docs/formats.md describes it.

#include "formats/document.hpp"

namespace graphopt {

inline constexpr std::int64_t kGraphoptJsonVersion = 1;

Program read_graphopt_json(Node root);
std::string write_graphopt_json(const Program& program);

}  // namespace graphopt
