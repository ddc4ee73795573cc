#include "dgc/driver.hpp"
#include "passes/registry.hpp"

namespace graphopt {

Pass dgc_pass() {
  using Kind = OptionSpec::Kind;
  return {
      "dgc",
      "Deep Gradient Compression. Momentum, Nesterov, weight decay and clipping are taken from the program's "
      "optimizer.",
      Claim::SameGradients,
      {{"nranks", Kind::Count, "",
        "the number of data-parallel ranks; without it any number, at a dense exchange's traffic"},
       {"sparsity", Kind::Numbers, "0.999", "the share of entries held back at each stage of the ramp"},
       {"rampup_begin_step", Kind::Count, "0", "steps of ordinary dense updates before compression starts"},
       {"rampup_step", Kind::Count, "1", "steps that the whole ramp takes"},
       {"min_elements", Kind::Count, "16384", "leave smaller parameters dense"},
       {"clip_norm", Kind::Number, "",
        "clip each compressed gradient before decay and accumulation, as the paper does"},
       {"bucket_size", Kind::Bytes, "",
        "gradients to exchange at once; by default an eighth, and at least 25MiB"}},
      [](const Program& program, const Options& options, const PassSettings& settings) {
        return run_dgc(program,
                       {.ranks = options.if_given("nranks", &Options::count),
                        .sparsities = options.numbers("sparsity"),
                        .ramp_begin = options.count("rampup_begin_step"),
                        .ramp_steps = options.count("rampup_step"),
                        .min_elements = options.count("min_elements"),
                        .clip_norm = options.if_given("clip_norm", &Options::number),
                        .bucket_bytes = options.if_given("bucket_size", &Options::bytes)},
                       settings.device);
      }};
}

}  // namespace graphopt
