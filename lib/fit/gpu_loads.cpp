#include "fit/gpu_loads.hpp"

#include "frameworks/prepare.hpp"

namespace graphopt {
namespace {

/// With this allowance, the peak is 85% of the free memory.
std::int64_t least_allowance(std::int64_t peak) { return (3 * peak + 16) / 17; }

/// Any size above one that is enough must be so too.
std::int64_t least_size(const std::function<bool(std::int64_t)>& is_enough) {
  std::int64_t low = 0;
  for (std::int64_t high = 16 * kMostBytes; low < high;) {
    const std::int64_t middle = low + (high - low) / 2;
    is_enough(middle) ? high = middle : low = middle + 1;
  }
  return low;
}

GpuLoad load_of(const Program& program) {
  const Memory memory = measure_memory(program);
  return {memory.peak, memory.resident(), estimate_allowance(program, memory)};
}

}  // namespace

std::vector<GpuLoad> measure_loads(const Program& program, std::size_t count) {
  if (count == 1) return {load_of(program)};
  std::vector<GpuLoad> loads;
  for (std::size_t gpu = 0; gpu < count; ++gpu)
    loads.push_back(load_of(counting_only(program, GpuSet().set(gpu))));
  return loads;
}

GpuRoom::GpuRoom(const GpuLoad& load, std::int64_t size, const FitOptions::Budget& budget)
    : peak(load.peak), resident(load.resident) {
  const bool is_free = budget.kind == FitOptions::Budget::Kind::FreeMemory;
  bytes = size + (is_free ? resident : 0);
  estimate = load.estimate.capped_for(bytes);
  if (is_free) estimate.context /= 4;  // for the kernels and workspaces that are loaded at first use
  allowance = budget.allowance.value_or(estimate.total());
}

void GpuRoom::take_a_chance() { allowance = std::min(allowance, least_allowance(peak)); }

std::int64_t least_free_memory(const GpuLoad& load) {
  return least_size([&](std::int64_t size) {
    GpuRoom gpu(load, size, {.kind = FitOptions::Budget::Kind::FreeMemory});
    gpu.take_a_chance();
    return gpu.fits();
  });
}

// The context is there before the free memory is measured, and a quarter as much again is allowed within
// that. What the allocator would strand is left out, as the bridge makes it give large blocks back.
std::int64_t least_device_memory(const GpuLoad& load) {
  return least_size([&](std::int64_t size) {
    const Allowance estimate = load.estimate.capped_for(size);
    const std::int64_t spare = estimate.scratch + least_allowance(load.peak);
    return load.peak + load.resident + spare + estimate.context * 5 / 4 <= size;
  });
}

}  // namespace graphopt
