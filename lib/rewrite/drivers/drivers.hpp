#pragma once

// The passes outside lib/remat, with typed options. docs/dgc.md, docs/training.md and docs/passes.md describe
// them. Lists of strings are selectors.

#include "frameworks/losses.hpp"
#include "frameworks/optimizers.hpp"
#include "rewrite/pass_result.hpp"

namespace graphopt {

struct DgcOptions {
  std::optional<std::int64_t> ranks;
  std::vector<double> sparsities;
  std::int64_t ramp_begin = 0;
  std::int64_t ramp_steps = 1;
  std::int64_t min_elements = 0;
  std::optional<double> clip_norm;
  std::optional<std::int64_t> bucket_bytes;
};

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

PassResult run_dgc(const Program& input, const DgcOptions& options, const Device& device);
PassResult run_loss(const Program& input, const LossOptions& options);
PassResult run_backward(const Program& input, const BackwardOptions& options);
PassResult run_optimizer(const Program& program, const OptimizerSettings& settings,
                         const std::vector<std::string>& no_decay);
PassResult run_split(const Program& input, const SplitOptions& options);
PassResult run_simplify(const Program& input);
PassResult run_cse(const Program& input);
PassResult run_dce(const Program& input);
PassResult run_remove_asserts(const Program& input);

}  // namespace graphopt
