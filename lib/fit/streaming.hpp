#pragma once

// Keeps parameters and state on the host, and on the device only while they are used.

#include "fit/planner.hpp"

namespace graphopt {

/// The inputs that can be streamed and are worth a transfer, those that cost the least time first. None in a
/// dialect without `fetch` and `store`.
std::vector<ValueId> find_streamable_inputs(const Program& program);

/// The program with `inputs` on the host. Each is fetched for its readers, and fetched again and stored for
/// the ops that write it.
Program stream_inputs(const Program& program, std::span<const ValueId> inputs);

/// The step's modelled time if no input had to be fetched or stored.
double seconds_without_streaming(const Program& program, const Device& device);

/// How much of `budget` saves more time if it holds streamed inputs than if the plan has it.
std::int64_t bytes_worth_keeping(Planner& planner, const Program& program, std::int64_t budget,
                                 const Device& device);

}  // namespace graphopt
