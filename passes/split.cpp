#include "passes/registry.hpp"
#include "training/drivers/drivers.hpp"

namespace graphopt {

Pass split_pass() {
  using Kind = OptionSpec::Kind;
  return {"split",
          "Write the forward program to OUT, with the backward program and a manifest beside it. It must "
          "come last.",
          Claim::SameResults,
          {{"inference", Kind::Flag, "false", "write only the forward pass, pruned and in test mode"},
           {"backward", Kind::Text, "",
            "the file of the backward program; by default OUT with .backward.json for its ending"},
           {"manifest", Kind::Text, "", "the file of the manifest; by default OUT with .manifest.json"}},
          [](const Program& program, const Options& options, const PassSettings& /*settings*/) {
            return run_split(program,
                             {options.flag("inference"), options.text("backward"), options.text("manifest")});
          },
          false,
          true};
}

}  // namespace graphopt
