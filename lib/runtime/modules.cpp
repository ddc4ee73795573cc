// CUDA and MPI are modules, loaded only when asked for, so that the program starts without their libraries.

#include <cstdlib>
#include <filesystem>

#include <dlfcn.h>

#include "runtime/backend.hpp"
#include "support/error.hpp"

namespace graphopt::runtime {
namespace {

/// Throws std::runtime_error, which names `tool` if the module was never built.
void* find_in_module(const char* file, const char* symbol, const char* tool) {
  std::error_code ignored;
  const std::filesystem::path folder = std::filesystem::read_symlink("/proc/self/exe", ignored).parent_path();
  for (const auto& path : {folder / file, folder / "../lib/graphopt" / file}) {
    if (!std::filesystem::exists(path, ignored)) continue;
    void* module = dlopen(path.c_str(), RTLD_NOW | RTLD_GLOBAL);  // MPI's own plug-ins look for its symbols
    void* entry = module == nullptr ? nullptr : dlsym(module, symbol);
    if (entry == nullptr) throw std::runtime_error(dlerror());
    return entry;
  }
  throw std::runtime_error(std::string("this graphopt was built without ") + tool);
}

}  // namespace

std::unique_ptr<Backend> open_backend(const std::string& name, std::string& choice) {
  if (name == "cpu") return make_cpu_backend();
  try {
    void* entry = find_in_module("libgraphopt_cuda.so", "graphopt_make_cuda_backend",
                                 "nvcc and cuDNN; install both and build again, or give --device=cpu");
    return std::unique_ptr<Backend>(reinterpret_cast<decltype(&graphopt_make_cuda_backend)>(entry)());
  } catch (const std::runtime_error& error) {
    if (name == "cuda") cannot_run("CUDA cannot be used: {}", error.what());
    choice = fmt::format("CUDA cannot be used: {}", error.what());
  }
  return make_cpu_backend();
}

std::unique_ptr<Ranks> join_ranks(double timeout_seconds) {
  const auto is_set = [](const char* name) { return std::getenv(name) != nullptr; };
  if (!is_set("OMPI_COMM_WORLD_SIZE") && !is_set("PMI_SIZE") && !is_set("PMIX_RANK")) return nullptr;
  try {
    void* entry = find_in_module("libgraphopt_mpi.so", "graphopt_join_mpi",
                                 "MPI; install libopenmpi-dev and build again");
    return std::unique_ptr<Ranks>(reinterpret_cast<decltype(&graphopt_join_mpi)>(entry)(timeout_seconds));
  } catch (const std::runtime_error& error) {
    cannot_run("MPI cannot be used: {}", error.what());
  }
}

}  // namespace graphopt::runtime
