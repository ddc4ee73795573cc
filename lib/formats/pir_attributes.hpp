#pragma once

// Attributes for new PIR ops, each of the kind that Paddle's op definition asks for.

#include <string>
#include <vector>

#include "ir/program.hpp"

namespace graphopt::pir {

Attribute boolean(std::string name, bool value);
Attribute int32(std::string name, std::int64_t value);
Attribute int64(std::string name, std::int64_t value);
Attribute float32(std::string name, double value);
Attribute float64(std::string name, double value);
Attribute string(std::string name, const std::string& value);
Attribute int64_list(std::string name, const std::vector<std::int64_t>& values);
Attribute shape(const std::vector<std::int64_t>& dims);
Attribute dtype(Element element);
Attribute cpu_place();

/// Wherever the executor runs the program.
Attribute default_place();

/// With 64-bit numbers in place of 32-bit ones.
Attribute widened(Attribute attribute);

/// Empty unless the op has a list of real numbers of this name.
std::vector<double> reals_of(const Op& op, std::string_view name);

/// Whether an attribute of this name says something about an op without changing what it computes.
bool is_annotation(std::string_view name);

}  // namespace graphopt::pir
