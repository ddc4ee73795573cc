// The GPU's loops around the kernel bodies.

#include <algorithm>
#include <cub/block/block_reduce.cuh>
#include <cub/device/device_radix_sort.cuh>

#include "kernels/bodies.hpp"
#include "runtime/cuda/launches.hpp"

namespace graphopt::runtime::cuda {
namespace {

using namespace kernels;

constexpr int kThreads = 256;
constexpr Index kMostBlocks = 1 << 16;

struct Views {
  View at[kMostViews];
};
static_assert(sizeof(Map) + sizeof(Views) + sizeof(Index) * 2 <= 4096,
              "a launch's arguments are limited to 4 KiB");

unsigned blocks_for(Index items) {
  return static_cast<unsigned>(std::clamp<Index>((items + kThreads - 1) / kThreads, 1, kMostBlocks));
}
__device__ Index first_item() { return Index{blockIdx.x} * blockDim.x + threadIdx.x; }
__device__ Index item_stride() { return Index{gridDim.x} * blockDim.x; }

template <typename Parameters>
__global__ void run_items(const __grid_constant__ Parameters parameters, const __grid_constant__ Views views,
                          Index count) {
  for (Index item = first_item(); item < count; item += item_stride()) run_item(parameters, views.at, item);
}

template <typename T>
__global__ void run_map(const __grid_constant__ Map map, const __grid_constant__ Views views, Index count) {
  for (Index item = first_item(); item < count; item += item_stride()) map_element<T>(map, views.at, item);
}

// A block finds one result at a time. Each thread takes fixed terms and CUB adds the threads up in a fixed
// order, so the sum is the same on every run.
template <typename T>
__global__ void run_reduction(const __grid_constant__ Map map, const __grid_constant__ Views views,
                              Index results) {
  using BlockReduce = cub::BlockReduce<Total<T>, kThreads>;
  __shared__ typename BlockReduce::TempStorage storage;
  const Reduction reduction = map.reduction;
  for (Index result = blockIdx.x; result < results; result += gridDim.x) {
    Total<T> totals[kMostOutputs];
    reduce_terms<T>(map, views.at, result, threadIdx.x, kThreads, totals);
    for (int output = 0; output < map.outputs; ++output) {
      const Total<T> total = BlockReduce(storage).Reduce(
          totals[output], [=](Total<T> a, Total<T> b) { return combine(reduction, a, b); });
      if (threadIdx.x == 0)
        store_total(map, views.at[output], locate_term(views.at[output], views.at[0], result, 0), total);
      __syncthreads();  // before the storage is used again
    }
  }
}

__global__ void make_keys(const float* vector, std::uint32_t* keys, std::uint32_t* positions, Index count) {
  for (Index i = first_item(); i < count; i += item_stride()) {
    keys[i] = rank_key(vector[i]);
    positions[i] = static_cast<std::uint32_t>(i);
  }
}

__global__ void take_first(const __grid_constant__ Views views, const std::uint32_t* sorted) {
  const Index k = load<Index>(views.at[2], views.at[2].offset);
  for (Index i = first_item(); i < views.at[0].dims[0]; i += item_stride())
    store(views.at[0], views.at[0].locate(i), Index{sorted[i < k ? i : 0]});
}

template <typename Parameters>
void launch(const Parameters& parameters, const Views& views, Workspace /*workspace*/, cudaStream_t stream) {
  const Index count = count_of(parameters, views.at);
  run_items<<<blocks_for(count), kThreads, 0, stream>>>(parameters, views, count);
}

template <typename T>
void launch_map(const Map& map, const Views& views, cudaStream_t stream) {
  if (map.reduction == Reduction::None) {
    run_map<T>
        <<<blocks_for(views.at[0].elements()), kThreads, 0, stream>>>(map, views, views.at[0].elements());
  } else {
    const Index results = count_of_reduction(views.at[0], false);
    run_reduction<T>
        <<<static_cast<unsigned>(std::clamp<Index>(results, 1, kMostBlocks)), kThreads, 0, stream>>>(
            map, views, results);
  }
}

void launch(const Map& map, const Views& views, Workspace /*workspace*/, cudaStream_t stream) {
  if (map.precision == Element::F32) return launch_map<float>(map, views, stream);
  map.precision == Element::F64 ? launch_map<double>(map, views, stream)
                                : launch_map<Index>(map, views, stream);
}

/// The length of each of the sort's four arrays, which keeps them aligned.
std::size_t padded_length(Index count) { return static_cast<std::size_t>((count + 63) / 64 * 64); }

// The sort is stable, so equal values stay in the order of their positions, as on the CPU.
cudaError_t sort(std::uint32_t* arrays, Index count, std::size_t& bytes, cudaStream_t stream) {
  const auto array = [&](std::size_t i) {
    return arrays == nullptr ? nullptr : arrays + i * padded_length(count);
  };
  return cub::DeviceRadixSort::SortPairsDescending(array(4), bytes, array(0), array(1), array(2), array(3),
                                                   static_cast<int>(count), 0, 32, stream);
}

void launch(const TopK& /*top_k*/, const Views& views, Workspace workspace, cudaStream_t stream) {
  const Index count = views.at[1].dims[0];
  const std::size_t length = padded_length(count);
  auto* arrays = static_cast<std::uint32_t*>(workspace.data);
  make_keys<<<blocks_for(count), kThreads, 0, stream>>>(floats_of(views.at[1]), arrays, arrays + 2 * length,
                                                        count);
  GRAPHOPT_CHECK(cudaGetLastError());
  std::size_t bytes = workspace.bytes - 4 * length * sizeof(std::uint32_t);
  GRAPHOPT_CHECK(sort(arrays, count, bytes, stream));
  take_first<<<blocks_for(views.at[0].dims[0]), kThreads, 0, stream>>>(views, arrays + 3 * length);
}

}  // namespace

std::size_t workspace_for_top_k(const Kernel& kernel) {
  std::size_t bytes = 0;
  GRAPHOPT_CHECK(sort(nullptr, kernel.views[1].dims[0], bytes, nullptr));
  return bytes + 4 * padded_length(kernel.views[1].dims[0]) * sizeof(std::uint32_t);
}

void launch_own(const Kernel& kernel, Workspace workspace, cudaStream_t stream) {
  Views views;
  std::copy(kernel.views.begin(), kernel.views.end(), views.at);
  std::visit(
      [&](const auto& parameters) {
        using Parameters = std::decay_t<decltype(parameters)>;
        if constexpr (!std::is_same_v<Parameters, Gemm> && !std::is_same_v<Parameters, Convolution> &&
                      !kIsForExecutor<Parameters>)
          launch(parameters, views, workspace, stream);
      },
      kernel.parameters);
  GRAPHOPT_CHECK(cudaGetLastError());
}

}  // namespace graphopt::runtime::cuda
