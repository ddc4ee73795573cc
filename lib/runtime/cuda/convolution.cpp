#include <array>

#include "runtime/cuda/launches.hpp"

namespace graphopt::runtime::cuda {
namespace {

using Finds = kernels::Convolution::Finds;

int narrow(kernels::Index size) { return static_cast<int>(size); }  // lowering has checked that it fits

Owned<cudnnTensorDescriptor_t> describe(const kernels::View& view) {
  auto tensor = own(cudnnCreateTensorDescriptor, cudnnDestroyTensorDescriptor);
  GRAPHOPT_CHECK(cudnnSetTensor4dDescriptor(tensor.get(), CUDNN_TENSOR_NCHW, CUDNN_DATA_FLOAT,
                                            narrow(view.dims[0]), narrow(view.dims[1]), narrow(view.dims[2]),
                                            narrow(view.dims[3])));
  return tensor;
}

}  // namespace

// The heuristics list the fastest first. Timing the candidates could choose differently from run to run.
template <typename Candidate, typename List, typename Measure>
void PlannedConvolution::choose(const List& list, const Measure& measure) {
  constexpr std::size_t kModestWorkspace = std::size_t{256} << 20;
  std::array<Candidate, 32> candidates{};
  int count = 0;
  check(list(static_cast<int>(candidates.size()), &count, candidates.data()), "listing cuDNN's algorithms");
  bool has_one = false;
  for (int i = 0; i < count; ++i) {
    const Candidate& candidate = candidates.at(static_cast<std::size_t>(i));
    std::size_t bytes = 0;
    if (candidate.status != CUDNN_STATUS_SUCCESS || candidate.determinism != CUDNN_DETERMINISTIC ||
        measure(candidate.algo, &bytes) != CUDNN_STATUS_SUCCESS)
      continue;
    if (has_one && bytes >= workspace_bytes_) continue;
    has_one = true;
    algorithm_ = candidate.algo;
    workspace_bytes_ = bytes;
    if (bytes <= kModestWorkspace) break;
  }
  if (!has_one) throw std::runtime_error("cuDNN has no deterministic algorithm for a convolution");
}

PlannedConvolution::PlannedConvolution(cudnnHandle_t cudnn, const kernels::Kernel& kernel)
    : image_(describe(kernel.views[0])),
      filter_(own(cudnnCreateFilterDescriptor, cudnnDestroyFilterDescriptor)),
      features_(describe(kernel.views[2])),
      settings_(own(cudnnCreateConvolutionDescriptor, cudnnDestroyConvolutionDescriptor)) {
  const auto& [finds, rows, columns, groups] = std::get<kernels::Convolution>(kernel.parameters);
  const kernels::View& filter = kernel.views[1];
  auto* const x = image_.get();
  auto* const w = filter_.get();
  auto* const y = features_.get();
  auto* const how = settings_.get();
  GRAPHOPT_CHECK(cudnnSetFilter4dDescriptor(w, CUDNN_DATA_FLOAT, CUDNN_TENSOR_NCHW, narrow(filter.dims[0]),
                                            narrow(filter.dims[1]), narrow(filter.dims[2]),
                                            narrow(filter.dims[3])));
  GRAPHOPT_CHECK(cudnnSetConvolution2dDescriptor(
      how, narrow(rows.padding), narrow(columns.padding), narrow(rows.stride), narrow(columns.stride),
      narrow(rows.dilation), narrow(columns.dilation), CUDNN_CROSS_CORRELATION, CUDNN_DATA_FLOAT));
  GRAPHOPT_CHECK(cudnnSetConvolutionGroupCount(how, narrow(groups)));
  GRAPHOPT_CHECK(cudnnSetConvolutionMathType(how, CUDNN_FMA_MATH));  // the default allows TF32
  if (finds == Finds::Features) {
    choose<cudnnConvolutionFwdAlgoPerf_t>(
        [&](auto... rest) { return cudnnGetConvolutionForwardAlgorithm_v7(cudnn, x, w, how, y, rest...); },
        [&](auto... rest) { return cudnnGetConvolutionForwardWorkspaceSize(cudnn, x, w, how, y, rest...); });
  } else if (finds == Finds::Image) {
    choose<cudnnConvolutionBwdDataAlgoPerf_t>(
        [&](auto... rest) {
          return cudnnGetConvolutionBackwardDataAlgorithm_v7(cudnn, w, y, how, x, rest...);
        },
        [&](auto... rest) {
          return cudnnGetConvolutionBackwardDataWorkspaceSize(cudnn, w, y, how, x, rest...);
        });
  } else {
    choose<cudnnConvolutionBwdFilterAlgoPerf_t>(
        [&](auto... rest) {
          return cudnnGetConvolutionBackwardFilterAlgorithm_v7(cudnn, x, y, how, w, rest...);
        },
        [&](auto... rest) {
          return cudnnGetConvolutionBackwardFilterWorkspaceSize(cudnn, x, y, how, w, rest...);
        });
  }
}

void PlannedConvolution::launch(cudnnHandle_t cudnn, const kernels::Kernel& kernel,
                                Workspace workspace) const {
  const float one = 1;
  const float zero = 0;
  float* image = floats_of(kernel.views[0]);
  float* filter = floats_of(kernel.views[1]);
  float* features = floats_of(kernel.views[2]);
  switch (std::get<kernels::Convolution>(kernel.parameters).finds) {
    case Finds::Features:
      return GRAPHOPT_CHECK(
          cudnnConvolutionForward(cudnn, &one, image_.get(), image, filter_.get(), filter, settings_.get(),
                                  static_cast<cudnnConvolutionFwdAlgo_t>(algorithm_), workspace.data,
                                  workspace_bytes_, &zero, features_.get(), features));
    case Finds::Image:
      return GRAPHOPT_CHECK(cudnnConvolutionBackwardData(
          cudnn, &one, filter_.get(), filter, features_.get(), features, settings_.get(),
          static_cast<cudnnConvolutionBwdDataAlgo_t>(algorithm_), workspace.data, workspace_bytes_, &zero,
          image_.get(), image));
    case Finds::Filter:
      return GRAPHOPT_CHECK(cudnnConvolutionBackwardFilter(
          cudnn, &one, image_.get(), image, features_.get(), features, settings_.get(),
          static_cast<cudnnConvolutionBwdFilterAlgo_t>(algorithm_), workspace.data, workspace_bytes_, &zero,
          filter_.get(), filter));
  }
}

}  // namespace graphopt::runtime::cuda
