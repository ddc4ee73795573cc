#pragma once

// graphopt's own format; docs/formats.md describes it.

#include "formats/files.hpp"
#include "formats/op_list.hpp"

namespace graphopt {

inline constexpr std::int64_t kGraphoptJsonVersion = 1;

inline constexpr std::array<std::string_view, 22> kFactKeys{
    "pure",       "fusion",          "views",      "writes",     "flops",      "bytes",
    "seconds",    "random",          "collective", "replayable", "generator",  "generator_bytes",
    "statistics", "next_statistics", "dim_orders", "copy",       "shape_only", "selects",
    "gradient",   "update",          "tf32",       "kernel"};

/// For a key that version 1 gained later. Older files may use it for something else, so a value of another
/// kind counts as absent.
template <typename Content>
Content read_newer_key(Node node, std::string_view key) {
  const auto found = node.find(key);
  const AttributeValue value = found ? found->value() : AttributeValue();
  return std::holds_alternative<Content>(value) ? std::get<Content>(value) : Content();
}

Program read_graphopt_json(OpList& file);
void write_graphopt_json(const Program& program, const Sink& sink);

}  // namespace graphopt
