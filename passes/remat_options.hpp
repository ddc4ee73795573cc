#pragma once

// The options that the passes of lib/remat share.

#include "passes/registry.hpp"
#include "remat/remat.hpp"

namespace graphopt {

inline OptionSpec fences_option() {
  return {"fences", OptionSpec::Kind::Flag, "true",
          "add no-op writes that stop Paddle's executor from running the new ops early"};
}

inline OptionSpec exclude_option() {
  return {"exclude", OptionSpec::Kind::List, "", "selectors of ops that are never recomputed"};
}

inline OptionSpec dropout_option() {
  return {"dropout",
          OptionSpec::Kind::Choice,
          "mask",
          "keep dropout's mask, with identical results, or replay it from an inserted seed",
          {"mask", "seed"}};
}

inline OptionSpec target_option() {
  return {"target",
          OptionSpec::Kind::Choice,
          "gpu",
          "the build that will run the program; on cpu, copies to the host save nothing",
          {"gpu", "cpu"}};
}

/// Reads those of the four that the pass has.
inline RematOptions read_remat_options(const Options& options) {
  return {{.fences = options.if_given("fences", &Options::flag).value_or(true),
           .host_to_host = options.if_given("target", &Options::text) == "cpu"},
          options.if_given("dropout", &Options::text) == "seed",
          options.given("exclude") ? options.list("exclude") : std::vector<std::string>(),
          options.are_defaults()};
}

}  // namespace graphopt
