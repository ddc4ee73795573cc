#pragma once

#include "ir/manifest.hpp"
#include "ir/program.hpp"

namespace graphopt {

/// The files are named as they are found from the manifest's folder; `backward` may be empty.
std::string write_manifest(const Manifest& manifest, const std::string& forward, const std::string& backward);

/// For each output, the input whose gradient the file says that it is, or nothing.
std::vector<std::string> gradient_owners(const Program& program);

}  // namespace graphopt
