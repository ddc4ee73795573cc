#pragma once

// CUDA and MPI are modules, loaded only when asked for, so that the program starts without their libraries.

namespace graphopt::runtime {

/// Throws std::runtime_error, which names `tool` if the module was never built.
void* find_in_module(const char* file, const char* symbol, const char* tool);

}  // namespace graphopt::runtime
