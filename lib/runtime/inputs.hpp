#pragma once

// A step's tensors by name: what goes in, what is made up, and what comes out.

#include "runtime/executor.hpp"

namespace graphopt::runtime {

inline constexpr std::string_view kGeneratorName = "graphopt.generator";
inline constexpr std::string_view kOutputPrefix = "output:";

/// Adds the inputs that `tensors` lacks, and returns their names. State that a pass added starts at zero, and
/// is not counted. The others depend only on the seed and their names, and suit the ops that read them.
/// Each rank has its own batch and generator.
std::vector<std::string> make_up_inputs(const Program& program, const Executable& executable,
                                        std::uint64_t seed, Tensors& tensors, int rank = 0);

/// Throws if a tensor has the wrong shape, or is of floats where whole numbers are wanted or the reverse.
void load_inputs(const Program& program, const Tensors& tensors, Executor& machine);

using NamedTensors = std::vector<std::pair<std::string, Tensor>>;

/// The outputs, with `kOutputPrefix`; then the parameters, the state and the generator.
NamedTensors read_results(const Program& program, const Executor& machine);

/// A view of a tensor's bytes, for `kernels::load` and `kernels::store`.
View view_of(const Tensor& tensor);

}  // namespace graphopt::runtime
