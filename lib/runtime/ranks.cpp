#include "runtime/ranks.hpp"

#include "support/error.hpp"
#include "support/text.hpp"

namespace graphopt::runtime {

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
