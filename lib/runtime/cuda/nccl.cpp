// Collectives on device memory. NCCL is loaded only for a run of several ranks.

#include <chrono>
#include <thread>

#include <dlfcn.h>

#include "runtime/cuda/launches.hpp"

#if __has_include(<nccl.h>)
#include <nccl.h>

#define GRAPHOPT_NCCL(function, ...) check(find<decltype(function)>(#function)(__VA_ARGS__), #function)

namespace graphopt::runtime::cuda {
namespace {

template <typename Function>
Function* find(const char* name) {
  static void* const kLibrary = dlopen("libnccl.so.2", RTLD_NOW);
  void* function = kLibrary == nullptr ? nullptr : dlsym(kLibrary, name);
  if (function == nullptr)
    throw std::runtime_error("several ranks on CUDA need NCCL, and libnccl.so.2 cannot be loaded");
  return reinterpret_cast<Function*>(function);
}

void check(ncclResult_t status, const char* call) {
  if (status != ncclSuccess)
    fail_call(call, find<decltype(ncclGetErrorString)>("ncclGetErrorString")(status));
}

class NcclRanks final : public Ranks {
 public:
  // The gather hands rank 0's id round. It also shows that every rank has come this far, as joining blocks.
  NcclRanks(Ranks& hosts, cudaStream_t stream) : hosts_(hosts), stream_(stream) {
    ncclUniqueId own{};
    if (hosts.rank() == 0) GRAPHOPT_NCCL(ncclGetUniqueId, &own);
    std::vector<ncclUniqueId> ids(static_cast<std::size_t>(hosts.size()));
    hosts.gather(reinterpret_cast<std::byte*>(ids.data()), reinterpret_cast<std::byte*>(&own), sizeof own);
    GRAPHOPT_NCCL(ncclCommInitRank, &communicator_, hosts.size(), ids[0], hosts.rank());
  }
  NcclRanks(const NcclRanks&) = delete;
  NcclRanks& operator=(const NcclRanks&) = delete;

  // Unlike ncclCommDestroy, this waits for no other rank, and ends a collective that has hung.
  ~NcclRanks() override { abort_(communicator_); }

  [[nodiscard]] int rank() const override { return hosts_.rank(); }
  [[nodiscard]] int size() const override { return hosts_.size(); }
  [[nodiscard]] double timeout_seconds() const override { return hosts_.timeout_seconds(); }

  void sum(std::byte* to, const std::byte* from, std::size_t count, Element element) override {
    const ncclDataType_t type =
        element == Element::F32 ? ncclFloat32 : (element == Element::F64 ? ncclFloat64 : ncclInt64);
    GRAPHOPT_NCCL(ncclAllReduce, from, to, count, type, ncclSum, communicator_, stream_);
    wait();
  }

  void gather(std::byte* to, const std::byte* from, std::size_t bytes) override {
    GRAPHOPT_NCCL(ncclAllGather, from, to, bytes, ncclUint8, communicator_, stream_);
    wait();
  }

 private:
  // It polls, since waiting on the stream would hang for ever on a rank that has died.
  void wait() {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::duration<double>(timeout_seconds());
    cudaError_t status = cudaSuccess;
    while ((status = cudaStreamQuery(stream_)) == cudaErrorNotReady) {
      static_cast<void>(cudaGetLastError());  // or the next launch could report "not ready"
      ncclResult_t trouble = ncclSuccess;
      GRAPHOPT_NCCL(ncclCommGetAsyncError, communicator_, &trouble);
      check(trouble, "a collective");
      if (std::chrono::steady_clock::now() > deadline)
        throw std::runtime_error(
            "the other ranks did not answer in time (--timeout); one may have died or hung");
      std::this_thread::yield();
    }
    cuda::check(status, "a collective");
  }

  Ranks& hosts_;
  cudaStream_t stream_;
  decltype(ncclCommAbort)* abort_ = find<decltype(ncclCommAbort)>("ncclCommAbort");
  ncclComm_t communicator_ = nullptr;
};

}  // namespace

std::unique_ptr<Ranks> join_nccl(Ranks& hosts, cudaStream_t stream) {
  return std::make_unique<NcclRanks>(hosts, stream);
}

}  // namespace graphopt::runtime::cuda

#else

std::unique_ptr<graphopt::runtime::Ranks> graphopt::runtime::cuda::join_nccl(Ranks& /*hosts*/,
                                                                             cudaStream_t /*stream*/) {
  throw std::runtime_error("several ranks on CUDA need NCCL, and this graphopt was built without nccl.h");
}

#endif
