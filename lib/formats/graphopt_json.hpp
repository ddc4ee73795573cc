#pragma once

// graphopt's own format; docs/formats.md describes it.

#include "formats/json.hpp"

namespace graphopt {

inline constexpr std::int64_t kGraphoptJsonVersion = 1;

Program read_graphopt_json(Json document);
std::string write_graphopt_json(const Program& program);

/// JSON on one line, with a space after each comma and colon and the format's keys in their usual order.
std::string one_line(const Json& json);

}  // namespace graphopt
