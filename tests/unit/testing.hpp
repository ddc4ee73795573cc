#pragma once

#include <string>
#include <vector>

#ifdef GRAPHOPT_CATCH2_V2
#include <catch2/catch.hpp>
#else
#include <catch2/catch_test_macros.hpp>
#endif

#include "pipeline/pipeline.hpp"
#include "support/error.hpp"

namespace graphopt::testing {

/// A count of random cases or of ops. The sanitizers make a test ten times slower, so they get a tenth.
constexpr unsigned scaled(unsigned count) {
#ifdef GRAPHOPT_SANITIZE
  return count / 10;
#else
  return count;
#endif
}

/// A prepared program from a short notation, with statements separated by `;` or lines:
///
///     in x:100            an input of 100 bytes; also `param`, `state`, `gradient`
///     h:50 = relu x       a pure op; a result is 100 bytes unless it says otherwise
///     = step_ w! g        `!` written, `+` a statistic, `~` shape only, `&` viewed by result 0
///     y = draw h @random  also @collective, @unknown, @selects, @fusible, @heavy, @scope=PATH, @seconds=X
///     backward            the ops from here on; also `update`
///     out y h
Program parse(const std::string& text);

/// Runs the pipeline, checks that its result is proved even after writing and reading it, and returns that.
Program rewritten(const Program& program, const std::string& pipeline);
PassLog log_of(Program program, const std::string& pipeline);

/// The op names from the first backward op on, with `'` after those of clones.
std::string backward_of(const Program& program);
std::int64_t peak_of(const Program& program);

template <typename Work>
std::string error_of(const Work& work) {
  try {
    work();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

inline bool contains(const std::string& text, std::string_view part) {
  return text.find(part) != std::string::npos;
}

/// `layers` ops f0, f1, ... in scopes net.0, net.1, ..., each of whose gradients reads the op's operand.
std::string chain(int layers);

}  // namespace graphopt::testing
