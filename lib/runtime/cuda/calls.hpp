#pragma once

// Every call into CUDA's libraries goes through GRAPHOPT_CHECK.

#include <memory>
#include <stdexcept>
#include <string>

#include <cublas_v2.h>
#include <cuda_runtime.h>
#include <cudnn.h>

#define GRAPHOPT_CHECK(call) ::graphopt::runtime::cuda::check((call), #call)

namespace graphopt::runtime::cuda {

inline void fail_call(const std::string& call, const char* reason) {
  throw std::runtime_error(call.substr(0, call.find('(')) + ": " + reason);
}

inline void check(cudaError_t status, const char* call) {
  if (status != cudaSuccess) fail_call(call, cudaGetErrorString(status));
}
inline void check(cublasStatus_t status, const char* call) {
  if (status != CUBLAS_STATUS_SUCCESS) fail_call(call, cublasGetStatusString(status));
}
inline void check(cudnnStatus_t status, const char* call) {
  if (status != CUDNN_STATUS_SUCCESS) fail_call(call, cudnnGetErrorString(status));
}

/// Owns a handle. Nothing can be done about a failure to destroy one.
template <typename Handle>
using Owned = std::shared_ptr<std::remove_pointer_t<Handle>>;

template <typename Handle, typename Status, typename Create>
Owned<Handle> own(const Create& create, Status (*destroy)(Handle)) {
  Handle handle = nullptr;
  check(create(&handle), "creating a handle");
  return {handle, destroy};
}

}  // namespace graphopt::runtime::cuda
