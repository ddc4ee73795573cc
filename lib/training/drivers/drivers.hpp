#pragma once

// The passes that complete or split a training step, with typed options. docs/training.md describes them.
// Lists of strings are selectors.

#include "frameworks/losses.hpp"
#include "frameworks/optimizers.hpp"
#include "rewrite/pass_result.hpp"

namespace graphopt {

struct LossOptions {
  LossSettings settings;
  std::optional<std::string> output;  ///< Its name.
  bool keeps_outputs = false;
};

struct BackwardOptions {
  std::optional<std::string> loss;  ///< An output's name.
  std::vector<std::string> parameters;
  std::vector<std::string> no_grad;
  bool undetach = false;
  std::optional<bool> train;  ///< If it is not set, ops in test mode get a warning.
};

struct SplitOptions {
  bool inference = false;
  std::string backward_file;
  std::string manifest_file;
};

PassResult run_loss(const Program& input, const LossOptions& options);
PassResult run_backward(const Program& input, BackwardOptions options);
PassResult run_optimizer(const Program& program, const OptimizerSettings& settings,
                         const std::vector<std::string>& no_decay);
PassResult run_split(const Program& input, const SplitOptions& options);

}  // namespace graphopt
