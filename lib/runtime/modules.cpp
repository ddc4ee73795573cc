#include "runtime/modules.hpp"

#include <filesystem>
#include <stdexcept>
#include <string>

#include <dlfcn.h>

namespace graphopt::runtime {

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

}  // namespace graphopt::runtime
