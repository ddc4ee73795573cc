#pragma once

#include <cstdint>
#include <vector>

namespace graphopt::runtime {

struct Tenant {
  std::int64_t bytes = 0;
  std::uint32_t first = 0;  ///< The first and the last op during which it is in use.
  std::uint32_t last = 0;
  std::int64_t offset = 0;
};

/// Sets offsets so that tenants that are alive together do not overlap. Returns the highest end.
std::int64_t lay_out_arena(std::vector<Tenant>& tenants);

}  // namespace graphopt::runtime
