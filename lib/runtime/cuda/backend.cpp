// A GPU as a device: the first visible one, or under mpirun one for each rank on the machine.

#include "runtime/backend.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <map>

#include "runtime/cuda/launches.hpp"
#include "runtime/relayed_ranks.hpp"

namespace graphopt::runtime::cuda {
namespace {

// Non-blocking, so that neither stream waits for the default one.
Owned<cudaStream_t> make_stream() {
  return own([](cudaStream_t* stream) { return cudaStreamCreateWithFlags(stream, cudaStreamNonBlocking); },
             cudaStreamDestroy);
}

/// This rank's number among those on its machine, as Open MPI, MPICH or Slurm gives it.
int local_rank() {
  for (const char* name : {"OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"}) {
    if (const char* number = std::getenv(name)) return std::max(0, std::atoi(number));
  }
  return 0;
}

cudaDeviceProp choose_gpu() {
  int count = 0;
  GRAPHOPT_CHECK(cudaGetDeviceCount(&count));
  const int gpu = local_rank() % std::max(count, 1);
  GRAPHOPT_CHECK(cudaSetDevice(gpu));
  cudaDeviceProp properties{};
  GRAPHOPT_CHECK(cudaGetDeviceProperties(&properties, gpu));
  return properties;
}

/// Whether any two ranks have the same card. Every rank gets the same answer.
bool share_a_card(Ranks& hosts, const cudaUUID_t& own) {
  std::vector<std::array<std::byte, sizeof own>> cards(static_cast<std::size_t>(hosts.size()));
  hosts.gather(cards[0].data(), reinterpret_cast<const std::byte*>(&own), sizeof own);
  std::ranges::sort(cards);
  return std::ranges::adjacent_find(cards) != cards.end();
}

class CudaBackend final : public Backend {
 public:
  CudaBackend() {
    GRAPHOPT_CHECK(cublasSetStream(blas_.get(), compute_.get()));
    GRAPHOPT_CHECK(cudnnSetStream(cudnn_.get(), compute_.get()));
  }
  CudaBackend(const CudaBackend&) = delete;
  CudaBackend& operator=(const CudaBackend&) = delete;
  ~CudaBackend() override {
    ranks_.reset();
    static_cast<void>(cudaDeviceSynchronize());
  }

  [[nodiscard]] std::string description() const override { return std::string("cuda (") + gpu_.name + ")"; }

  std::size_t prepare(const kernels::Kernel& kernel) override {
    std::size_t bytes = 0;
    if (std::holds_alternative<kernels::Convolution>(kernel.parameters))
      bytes = convolutions_.try_emplace(&kernel, cudnn_.get(), kernel).first->second.workspace_bytes();
    if (std::holds_alternative<kernels::TopK>(kernel.parameters)) bytes = workspace_for_top_k(kernel);
    workspace_.bytes = std::max(workspace_.bytes, bytes);
    return bytes;
  }

  std::byte* allocate(std::size_t bytes, bool on_host) override {
    void* memory = nullptr;
    const cudaError_t status = on_host ? cudaMallocHost(&memory, bytes) : cudaMalloc(&memory, bytes);
    if (status == cudaErrorMemoryAllocation) {
      static_cast<void>(cudaGetLastError());  // or the next launch would report it
      return nullptr;
    }
    check(status, "allocating memory");
    memory_.emplace_back(memory, on_host ? cudaFreeHost : cudaFree);
    return static_cast<std::byte*>(memory);
  }

  // On the compute stream: a plain cudaMemcpy may return before its data have arrived, and that stream would
  // not wait.
  void upload(std::byte* to, const char* from, std::size_t bytes) override { copy_now(to, from, bytes); }
  void download(char* to, const std::byte* from, std::size_t bytes) override { copy_now(to, from, bytes); }

  void launch(const kernels::Kernel& kernel) override {
    if (workspace_.data == nullptr && workspace_.bytes > 0) {
      workspace_.data = allocate(workspace_.bytes, false);
      if (workspace_.data == nullptr)
        throw std::runtime_error("the GPU has no memory left for cuDNN's and CUB's workspace");
    }
    if (const auto* gemm = std::get_if<kernels::Gemm>(&kernel.parameters))
      return multiply(*gemm, kernel.views);
    if (const auto planned = convolutions_.find(&kernel); planned != convolutions_.end())
      return planned->second.launch(cudnn_.get(), kernel, workspace_);
    launch_own(kernel, workspace_, compute_.get());
  }

  void fill(std::byte* to, std::byte value, std::size_t bytes) override {
    GRAPHOPT_CHECK(cudaMemsetAsync(to, static_cast<int>(value), bytes, compute_.get()));
  }
  void copy(std::byte* to, const std::byte* from, std::size_t bytes) override {
    GRAPHOPT_CHECK(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, copies_.get()));
  }

  Ranks& reach(Ranks& hosts) override {
    if (!ranks_)
      ranks_ = share_a_card(hosts, gpu_.uuid) ? std::make_unique<RelayedRanks>(hosts, *this)
                                              : join_nccl(hosts, compute_.get());
    return *ranks_;
  }

  void record(Queue queue, EventId event) override {
    while (events_.size() <= event)
      events_.push_back(own([](cudaEvent_t* made) { return cudaEventCreate(made); }, cudaEventDestroy));
    GRAPHOPT_CHECK(cudaEventRecord(events_[event].get(), stream_of(queue)));
  }

  void wait(Queue queue, EventId event) override {
    GRAPHOPT_CHECK(cudaStreamWaitEvent(stream_of(queue), events_.at(event).get(), 0));
  }

  void finish() override {
    GRAPHOPT_CHECK(cudaStreamSynchronize(copies_.get()));
    GRAPHOPT_CHECK(cudaStreamSynchronize(compute_.get()));
  }

  [[nodiscard]] double seconds_between(EventId first, EventId second) const override {
    float milliseconds = 0;
    GRAPHOPT_CHECK(cudaEventElapsedTime(&milliseconds, events_.at(first).get(), events_.at(second).get()));
    return milliseconds / 1e3;
  }

 private:
  [[nodiscard]] cudaStream_t stream_of(Queue queue) const {
    return queue == Queue::Compute ? compute_.get() : copies_.get();
  }

  void copy_now(void* to, const void* from, std::size_t bytes) {
    GRAPHOPT_CHECK(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, compute_.get()));
    GRAPHOPT_CHECK(cudaStreamSynchronize(compute_.get()));
  }

  // cuBLAS's default mode uses neither TF32 nor atomics.
  void multiply(const kernels::Gemm& gemm, const std::vector<kernels::View>& views) {
    const auto order = [](const kernels::Gemm::Matrix& matrix) {
      return matrix.is_transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
    };
    GRAPHOPT_CHECK(cublasSgemmStridedBatched(
        blas_.get(), order(gemm.a), order(gemm.b), gemm.m, gemm.n, gemm.k, &gemm.alpha, floats_of(views[1]),
        gemm.a.leading, gemm.a.batch_stride, floats_of(views[2]), gemm.b.leading, gemm.b.batch_stride,
        &gemm.beta, floats_of(views[0]), gemm.c.leading, gemm.c.batch_stride, gemm.batch));
  }

  cudaDeviceProp gpu_ = choose_gpu();
  Owned<cudaStream_t> compute_ = make_stream();
  Owned<cudaStream_t> copies_ = make_stream();
  Owned<cublasHandle_t> blas_ = own(cublasCreate, cublasDestroy);
  Owned<cudnnHandle_t> cudnn_ = own(cudnnCreate, cudnnDestroy);
  std::vector<std::shared_ptr<void>> memory_;
  std::vector<Owned<cudaEvent_t>> events_;
  std::map<const kernels::Kernel*, PlannedConvolution> convolutions_;
  Workspace workspace_;
  std::unique_ptr<Ranks> ranks_;
};

}  // namespace
}  // namespace graphopt::runtime::cuda

graphopt::runtime::Backend* graphopt_make_cuda_backend() {
  return new graphopt::runtime::cuda::CudaBackend();
}
