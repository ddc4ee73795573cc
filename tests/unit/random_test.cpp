// The passes and the proof are written apart, so on seeded random programs each tests the other.

#include "tests/unit/generator.hpp"

namespace graphopt::testing {

TEST_CASE("pipelines keep results, and auto-recompute never raises the peak") {
  unsigned lowered = 0;
  for (unsigned seed = 0; seed < scaled(1000); ++seed) {
    const std::string text = Generator(seed).program();
    INFO("seed " << seed << "\n" << text);
    const Program program = parse(text);
    const std::int64_t peak = peak_of(rewritten(program, "auto-recompute"));
    REQUIRE(peak <= peak_of(program));
    lowered += peak < peak_of(program) ? 1 : 0;
    rewritten(program, "simplify,recompute,simplify");
    rewritten(program, "recompute,auto-recompute{policy=fusion aggressive},offload{min_size=1},recompute");
  }
  CHECK(lowered > scaled(100));
}

}  // namespace graphopt::testing
