#pragma once

// Vectors whose length is known only when the program runs. Each has room for its longest, and its spare
// elements repeat the first, so that most kernels can treat it as whole.

#include "kernels/emitter.hpp"

namespace graphopt::kernels {

struct Padded {
  View vector;
  View count;  ///< A scalar. If it is absent, all elements count.
};

/// A scalar that lasts for the whole step.
View make_count(Emitter& emit, const Formula& count);

/// Fills the spare elements.
void pad(Emitter& emit, const Padded& padded);

/// Each returns the output's count.
View take_prefix(Emitter& emit, const View& output, const View& vector, const View& count);
View concatenate_padded(Emitter& emit, const View& output, const std::vector<Padded>& parts);
View split_padded(Emitter& emit, const std::vector<View>& equal_parts, const Padded& whole);

/// Adds those of `items` that count to `target`, at `positions`.
void add_at(Emitter& emit, const View& target, const View& positions, const Padded& items);

}  // namespace graphopt::kernels
