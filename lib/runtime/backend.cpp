#include "runtime/backend.hpp"

#include "runtime/modules.hpp"
#include "support/error.hpp"

namespace graphopt::runtime {

std::unique_ptr<Backend> open_backend(const std::string& name, std::string& choice) {
  if (name == "cpu") return make_cpu_backend();
  try {
    void* entry = find_in_module("libgraphopt_cuda.so", "graphopt_make_cuda_backend", "nvcc");
    return std::unique_ptr<Backend>(reinterpret_cast<decltype(&graphopt_make_cuda_backend)>(entry)());
  } catch (const std::runtime_error& error) {
    if (name == "cuda") cannot_run("CUDA cannot be used: {}", error.what());
    choice = fmt::format("CUDA cannot be used: {}", error.what());
  }
  return make_cpu_backend();
}

}  // namespace graphopt::runtime
