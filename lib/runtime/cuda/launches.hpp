#pragma once

#include "kernels/kernel.hpp"
#include "runtime/cuda/calls.hpp"
#include "runtime/ranks.hpp"

namespace graphopt::runtime::cuda {

struct Workspace {
  void* data = nullptr;
  std::size_t bytes = 0;
};

/// Launches a kernel of graphopt's own: any but a product or a convolution.
void launch_own(const kernels::Kernel& kernel, Workspace workspace, cudaStream_t stream);
std::size_t workspace_for_top_k(const kernels::Kernel& kernel);

/// The same ranks as `hosts`, for memory on their GPUs.
std::unique_ptr<Ranks> join_nccl(Ranks& hosts, cudaStream_t stream);

/// A convolution with a deterministic algorithm in full float32, chosen by cuDNN's heuristics.
class PlannedConvolution {
 public:
  PlannedConvolution(cudnnHandle_t cudnn, const kernels::Kernel& kernel);
  [[nodiscard]] std::size_t workspace_bytes() const { return workspace_bytes_; }
  void launch(cudnnHandle_t cudnn, const kernels::Kernel& kernel, Workspace workspace) const;

 private:
  template <typename Candidate, typename List, typename Measure>
  void choose(const List& list, const Measure& measure);

  Owned<cudnnTensorDescriptor_t> image_;
  Owned<cudnnFilterDescriptor_t> filter_;
  Owned<cudnnTensorDescriptor_t> features_;
  Owned<cudnnConvolutionDescriptor_t> settings_;
  int algorithm_ = 0;
  std::size_t workspace_bytes_ = 0;
};

inline float* floats_of(const kernels::View& view) { return static_cast<float*>(view.data) + view.offset; }

}  // namespace graphopt::runtime::cuda
