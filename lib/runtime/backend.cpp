#include "runtime/backend.hpp"

#include <filesystem>

#include <dlfcn.h>

#include "ir/error.hpp"

namespace graphopt::runtime {
namespace {

// The module is loaded only now, so that the program starts where CUDA's libraries are missing.
std::unique_ptr<Backend> open_cuda() {
  std::error_code ignored;
  const std::filesystem::path folder = std::filesystem::read_symlink("/proc/self/exe", ignored).parent_path();
  for (const char* place : {"libgraphopt_cuda.so", "../lib/graphopt/libgraphopt_cuda.so"}) {
    if (!std::filesystem::exists(folder / place, ignored)) continue;
    void* module = dlopen((folder / place).c_str(), RTLD_NOW);
    void* entry = module == nullptr ? nullptr : dlsym(module, "graphopt_make_cuda_backend");
    if (entry == nullptr) throw std::runtime_error(dlerror());
    return std::unique_ptr<Backend>(reinterpret_cast<decltype(&graphopt_make_cuda_backend)>(entry)());
  }
  throw std::runtime_error("this graphopt was built without nvcc");
}

}  // namespace

std::unique_ptr<Backend> open_backend(const std::string& name, std::string& choice) {
  if (name == "cpu") return make_cpu_backend();
  try {
    return open_cuda();
  } catch (const std::runtime_error& error) {
    if (name == "cuda") cannot_run("CUDA cannot be used: {}", error.what());
    choice = fmt::format("CUDA cannot be used: {}", error.what());
  }
  return make_cpu_backend();
}

}  // namespace graphopt::runtime
