#pragma once

// How a program stands against the memory of real GPUs. What is left there for the peak depends on the plan,
// since the order of its allocations decides how much the allocator strands.

#include "analysis/allowance.hpp"
#include "fit/fit.hpp"

namespace graphopt {

/// Bytes by GPU, or one figure for all GPUs together.
using Sizes = std::vector<std::int64_t>;

/// What a program takes from one GPU.
struct GpuLoad {
  std::int64_t peak = 0;
  std::int64_t resident = 0;
  Allowance estimate;  ///< On a large GPU.
};

/// Of each of `count` GPUs. One stands for all together.
std::vector<GpuLoad> measure_loads(const Program& program, std::size_t count);

/// A load on a GPU of some size.
struct GpuRoom {
  GpuRoom(const GpuLoad& load, std::int64_t size, const FitOptions::Budget& budget);

  /// What is left for the peak.
  [[nodiscard]] std::int64_t room() const { return bytes - resident - allowance; }
  [[nodiscard]] bool fits() const { return peak <= room(); }

  /// The allowance is for an allocator that never gives memory back, as the real one does before it fails.
  /// This lowers it to the least with which a step is still worth running.
  void take_a_chance();

  std::int64_t peak;
  std::int64_t resident;
  std::int64_t bytes;  ///< Of the GPU, as far as the step can tell.
  Allowance estimate;
  std::int64_t allowance;
};

/// The least `free_memory` for which `margins` accepts a plan with this load.
std::int64_t least_free_memory(const GpuLoad& load);

/// The size of a GPU that has so much free, whichever plan of this peak is found.
std::int64_t least_device_memory(const GpuLoad& load);

}  // namespace graphopt
