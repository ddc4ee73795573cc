#include "passes/remat_options.hpp"

namespace graphopt {

Pass offload_pass() {
  using Kind = OptionSpec::Kind;
  return {
      "offload",
      "Copy values to pinned host memory after their producer, and back ahead of the backward pass. Put it "
      "after any recompute pass.",
      Claim::SameResults,
      {{"values", Kind::List, "",
        "selectors of the values to offload, if not all that the backward pass waits for"},
       {"prefetch", Kind::Count, "1",
        "fetch a value when the Nth offloaded value before it is needed; 0 fetches on demand"},
       {"min_size", Kind::Bytes, "4KiB", "leave smaller values on the device; with values, only if given"},
       target_option(),
       fences_option()},
      [](const Program& program, const Options& options, const PassSettings& settings) {
        const bool has_min_size = options.given("min_size") || !options.given("values");
        return offload(program,
                       {.remat = read_remat_options(options),
                        .values = options.list("values"),
                        .prefetch = static_cast<std::size_t>(options.count("prefetch")),
                        .min_bytes = has_min_size ? options.bytes("min_size") : 0},
                       settings);
      }};
}

}  // namespace graphopt
