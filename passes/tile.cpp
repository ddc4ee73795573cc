#include "passes/registry.hpp"
#include "tiling/tiling.hpp"

namespace graphopt {

Pass tile_pass() {
  using Kind = OptionSpec::Kind;
  return {"tile",
          "Cut one region of ops along an axis, and run its tiles in turn. Sums then round differently.",
          Claim::SameUpToRounding,
          {{"values", Kind::List, "", "selectors of values that the region grows from, if not the largest"},
           {"axis", Kind::Count, "", "the axis of the largest of those values to cut, if not the best"},
           {"batch", Kind::Flag, "false", "in place of values: cut the whole step into micro-batches"},
           {"count", Kind::Count, "8", "how many tiles"}},
          [](const Program& program, const Options& options, const PassSettings& /*settings*/) {
            return tiling::run_tile(program, {.values = options.list("values"),
                                              .axis = options.if_given("axis", &Options::count),
                                              .count = options.count("count"),
                                              .batch = options.flag("batch")});
          }};
}

}  // namespace graphopt
