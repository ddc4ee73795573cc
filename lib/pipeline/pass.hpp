#pragma once

#include <string>
#include <vector>

#include "pipeline/options.hpp"
#include "rewrite/pass_result.hpp"

namespace graphopt {

struct Pass {
  std::string name;
  std::string summary;
  Claim claim = Claim::SameResults;
  std::vector<OptionSpec> options;
  PassResult (*run)(const Program&, const Options&, const PassSettings&) = nullptr;
  bool builds_step = false;  ///< It adds a part of the step, so later figures are compared with its result.
  bool is_last = false;      ///< No pass may follow it.
};

/// The registry. It is defined in `passes`, and is all that this library takes from there.
const std::vector<Pass>& all_passes();

}  // namespace graphopt
