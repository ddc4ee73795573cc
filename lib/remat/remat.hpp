#pragma once

// The passes that lower the peak: rematerialization and offloading. docs/passes.md describes
// their options. Lists of strings are selectors unless a comment says otherwise.

#include "rewrite/apply.hpp"
#include "rewrite/pass_result.hpp"

namespace graphopt {

/// What all of them take.
struct RematOptions {
  ApplyOptions apply;
  bool seeds_dropout = false;
  std::vector<std::string> exclude;
  bool is_default = false;  ///< The user gave no option, and so has asked only for a lower peak.
};

struct RecomputeOptions {
  RematOptions remat;
  std::vector<std::string> checkpoints;
  std::vector<std::string> segments;  ///< Scope globs, or `marked`.
  std::optional<std::int64_t> every;
  std::optional<std::string> layers;  ///< A scope glob.

  // Paddle's ways of excluding parts of the segments.
  std::int64_t excluded_chunks = 0;
  std::vector<std::string> excluded_patterns;
  bool patterns_are_chains = false;
  std::vector<std::int64_t> excluded_segments;
};

struct AutoRecomputeOptions {
  RematOptions remat;
  bool follows_fusion_rules = false;
  bool aggressive = false;
  std::optional<double> max_overhead;
  std::vector<std::string> recomputable_ops;  ///< Op types.
};

struct OffloadOptions {
  RematOptions remat;
  std::vector<std::string> values;
  std::size_t prefetch = 1;
  std::int64_t min_bytes = 0;
};

PassResult recompute(const Program& program, const RecomputeOptions& options, const PassSettings& settings);
PassResult auto_recompute(const Program& program, const AutoRecomputeOptions& options,
                          const PassSettings& settings);
PassResult apply_checkpoints(const Program& program, const RematOptions& options,
                             const PassSettings& settings);
PassResult offload(const Program& program, const OffloadOptions& options, const PassSettings& settings);

}  // namespace graphopt
