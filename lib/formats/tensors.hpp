#pragma once

// Tensor files: safetensors, and NumPy's .npy.

#include <map>
#include <string>

#include "ir/program.hpp"

namespace graphopt {

/// Row-major and little-endian.
struct Tensor {
  Type type;
  std::string bytes;
};
using Tensors = std::map<std::string, Tensor>;

/// Tells the two formats by their contents. The tensor of a .npy file gets `name`.
Tensors read_tensors(std::string_view file, const std::string& name);
std::string write_safetensors(const Tensors& tensors);

/// What graphopt JSON may say of an input, beyond its name and type.
struct InputDetails {
  std::vector<std::int64_t> dim_order;
  std::optional<std::string> contents;
};

/// One for each of the program's inputs.
std::vector<InputDetails> read_input_details(const Program& program);

}  // namespace graphopt
