#pragma once

#include <string_view>
#include <vector>

#include "pipeline/pass.hpp"
#include "report/pass_report.hpp"

namespace graphopt {

struct Stage {
  const Pass* pass;
  Options options;
};

/// Throws if there is none.
const Pass& find_pass(std::string_view name);

/// Reads `recompute{every=2},dgc{sparsity=0.75,0.999 rampup_step=8}`. Quotes protect spaces, commas and
/// braces.
std::vector<Stage> parse_pipeline(std::string_view text);

/// Rewrites `program`, so that each budget holds for the result. It stops after a pass whose claim is not
/// proved; see `RewriteReport::failure`.
RewriteReport run_pipeline(Program& program, const std::vector<Stage>& stages, const PassSettings& settings,
                           std::optional<Companions>* companions = nullptr);

}  // namespace graphopt
