#include "runtime/ranks.hpp"

#include <algorithm>
#include <cstdlib>

#include "runtime/modules.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace graphopt::runtime {

std::unique_ptr<Ranks> join_ranks(double timeout_seconds) {
  const auto is_set = [](const char* name) { return std::getenv(name) != nullptr; };
  if (!is_set("OMPI_COMM_WORLD_SIZE") && !is_set("PMI_SIZE") && !is_set("PMIX_RANK")) return nullptr;
  try {
    void* entry = find_in_module("libgraphopt_mpi.so", "graphopt_join_mpi", "MPI");
    return std::unique_ptr<Ranks>(reinterpret_cast<decltype(&graphopt_join_mpi)>(entry)(timeout_seconds));
  } catch (const std::runtime_error& error) {
    cannot_run("MPI cannot be used: {}", error.what());
  }
}

void require_agreement(Ranks& ranks, std::string_view what, std::uint64_t fingerprint) {
  std::vector<std::uint64_t> all(static_cast<std::size_t>(ranks.size()));
  ranks.gather(reinterpret_cast<std::byte*>(all.data()), reinterpret_cast<std::byte*>(&fingerprint),
               sizeof fingerprint);
  std::vector<std::string> others;
  for (std::size_t rank = 1; rank < all.size(); ++rank) {
    if (all[rank] != all[0]) others.push_back(fmt::format("rank {}", rank));
  }
  if (!others.empty()) fail("the ranks disagree on {}: rank 0 differs from {}", what, join_some(others));
}

}  // namespace graphopt::runtime
