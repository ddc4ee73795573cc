#include "passes/remat_options.hpp"

namespace graphopt {

Pass recompute_pass() {
  using Kind = OptionSpec::Kind;
  return {
      "recompute",
      "Keep checkpoints and recompute the rest. With no options it uses the program's marked segments, or "
      "finds checkpoints itself.",
      Claim::SameResults,
      {{"checkpoints", Kind::List, "", "selectors of the values to keep, or auto"},
       {"segments", Kind::List, "", "scope globs, each call of which is a segment, or marked"},
       {"every", Kind::Count, "", "make a segment of every N layers"},
       {"layers", Kind::Text, "", "scope glob of the layers that every counts, if not the repeated block"},
       exclude_option(),
       {"no_recompute_segments", Kind::Counts, "", "positions, from 0, of segments to spare"},
       {"refined_ops_patterns", Kind::List, "",
        "PRE:MAIN:SUF[:NUM], op types joined by +; spare MAIN in the first NUM matches"},
       {"pattern_match",
        Kind::Choice,
        "sequence",
        "match neighbours in order, NUM per mesh, or def-use chains, NUM per segment",
        {"sequence", "chain"}},
       {"sr", Kind::Count, "0", "spare the first N chunks of each process mesh"},
       dropout_option(),
       fences_option()},
      [](const Program& program, const Options& options, const PassSettings& settings) {
        return recompute(program,
                         {.remat = read_remat_options(options),
                          .checkpoints = options.list("checkpoints"),
                          .segments = options.list("segments"),
                          .every = options.if_given("every", &Options::count),
                          .layers = options.if_given("layers", &Options::text),
                          .excluded_chunks = options.count("sr"),
                          .excluded_patterns = options.list("refined_ops_patterns"),
                          .patterns_are_chains = options.text("pattern_match") == "chain",
                          .excluded_segments = options.counts("no_recompute_segments")},
                         settings);
      }};
}

}  // namespace graphopt
