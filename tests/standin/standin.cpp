// Two pretend H100s for LD_PRELOAD. Kernels do nothing, and every call that is not here succeeds and does
// nothing: see ./run. It is as strict as a GPU in these ways:
//  - the host cannot read or write a GPU's memory, and gets SIGSEGV if it tries;
//  - a small asynchronous copy to or from pinned memory lands only when the host waits;
//  - each GPU has a capacity of its own.
// It also keeps a simulated clock, which stands still until a benchmark gives the link a rate.

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <vector>

#include <cublasLt.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <sys/mman.h>

namespace {

constexpr size_t kPage = 2 << 20;
constexpr size_t kLargestRealCopy = 4096;  // scalars and small tables really travel

struct Block {
  size_t bytes;
  char* contents;  ///< Where the stand-in keeps what the block holds.
  int gpu;
};
using Blocks = std::map<const char*, Block>;

struct Copy {
  char* to;
  const char* from;
  size_t bytes;
};

struct Event {
  long waits = 0;      ///< When it was recorded.
  double seconds = 0;  ///< When its stream reaches it.
};

std::recursive_mutex mutex;
Blocks device_blocks, pinned_blocks;
std::array<size_t, 2> allocated_bytes;  // by GPU
std::vector<Copy> pending_copies;
thread_local int current_device;
long waits = 1;  // counts the host's waits

// When each stream, the kernels' engine and the two copy engines are next free.
std::map<cudaStream_t, double> streams;
double kernel_engine, to_gpu_engine, to_host_engine;

double end_of_all_work() { return std::max({kernel_engine, to_gpu_engine, to_host_engine}); }

char* map_lazily(size_t bytes, int protection = PROT_READ | PROT_WRITE) {
  void* start = mmap(nullptr, bytes + kPage, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return static_cast<char*>(start) + (kPage - reinterpret_cast<size_t>(start) % kPage) % kPage;
}

/// Where the byte at `pointer` is kept, or null if the pointer is in none of the blocks.
char* contents_at(const Blocks& blocks, const void* pointer) {
  const auto* address = static_cast<const char*>(pointer);
  auto after = blocks.upper_bound(address);
  if (after == blocks.begin()) return nullptr;
  const auto& [start, block] = *--after;
  return address < start + block.bytes ? block.contents + (address - start) : nullptr;
}

void finish_copies() {
  for (const auto& [to, from, bytes] : pending_copies) std::memmove(to, from, bytes);
  pending_copies.clear();
}

int succeed() { return 0; }

}  // namespace

extern "C" {

// Read and set these through ctypes.
size_t standin_capacity = 80UL << 30, standin_pinned_bytes;
long standin_launches, standin_syncs, standin_default_stream_copies;
long standin_host_is_ahead;  // if set, an event is not complete until the host has waited
double standin_link_rate;    // bytes a second, each way
double standin_seconds;      // the host's time

static double occupy(double& engine, cudaStream_t stream, double seconds) {
  std::scoped_lock lock(mutex);
  return engine = streams[stream] = std::max({engine, streams[stream], standin_seconds}) + seconds;
}
static cudaError_t wait_until(double seconds) {
  std::scoped_lock lock(mutex);
  finish_copies();
  standin_seconds = std::max(standin_seconds, seconds);
  return ++waits, ++standin_syncs, cudaSuccess;
}
// The driver stages a large copy of pageable memory: it is half as fast, and the host waits for it.
static void time_copy(void* to, const void* from, size_t bytes, cudaStream_t stream) {
  const bool to_gpu = contents_at(device_blocks, to) != nullptr;
  if (standin_link_rate == 0 || to_gpu == (contents_at(device_blocks, from) != nullptr)) return;
  const bool is_staged = bytes > 65536 && contents_at(pinned_blocks, to_gpu ? from : to) == nullptr;
  const double seconds = static_cast<double>(bytes) / standin_link_rate * (is_staged ? 2 : 1);
  const double end = occupy(to_gpu ? to_gpu_engine : to_host_engine, stream, seconds);
  if (is_staged) standin_seconds = end;
}

/// Only a benchmark's meter can tell how long a kernel takes.
void standin_run_kernel(cudaStream_t stream, double seconds) { occupy(kernel_engine, stream, seconds); }

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  std::scoped_lock lock(mutex);
  if (allocated_bytes[current_device] + bytes > standin_capacity) return cudaErrorMemoryAllocation;
  char* start = map_lazily(bytes, PROT_NONE);
  device_blocks[start] = {bytes, map_lazily(bytes), current_device};
  allocated_bytes[current_device] += bytes;
  return *pointer = start, cudaSuccess;
}
cudaError_t cudaFree(void* pointer) {
  std::scoped_lock lock(mutex);
  if (auto found = device_blocks.extract(static_cast<char*>(pointer))) {
    const Block& block = found.mapped();
    finish_copies();
    ++waits;
    standin_seconds = std::max(standin_seconds, end_of_all_work());
    allocated_bytes[block.gpu] -= block.bytes;
    munmap(pointer, block.bytes);
    munmap(block.contents, block.bytes);
  }
  return cudaSuccess;
}
cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  std::scoped_lock lock(mutex);
  char* start = map_lazily(bytes);
  pinned_blocks[start] = {bytes, start, current_device};
  standin_pinned_bytes += bytes;
  return *pointer = start, cudaSuccess;
}
cudaError_t cudaFreeHost(void* pointer) {
  std::scoped_lock lock(mutex);
  if (auto found = pinned_blocks.extract(static_cast<char*>(pointer)))
    standin_pinned_bytes -= found.mapped().bytes;
  return cudaSuccess;
}
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  std::scoped_lock lock(mutex);
  *total = standin_capacity;
  *free = standin_capacity - allocated_bytes[current_device];
  return cudaSuccess;
}
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  std::scoped_lock lock(mutex);
  *attributes = {};
  if (contents_at(device_blocks, pointer) != nullptr) attributes->type = cudaMemoryTypeDevice;
  if (contents_at(pinned_blocks, pointer) != nullptr) attributes->type = cudaMemoryTypeHost;
  return cudaSuccess;
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
  std::scoped_lock lock(mutex);
  time_copy(to, from, bytes, stream);
  if (bytes > kLargestRealCopy) return cudaSuccess;
  char* to_device = contents_at(device_blocks, to);
  const char* from_device = contents_at(device_blocks, from);
  const bool is_pinned =
      contents_at(pinned_blocks, to) != nullptr || contents_at(pinned_blocks, from) != nullptr;
  const bool is_pageable = to_device == nullptr || from_device == nullptr;
  pending_copies.push_back({to_device != nullptr ? to_device : static_cast<char*>(to),
                            from_device != nullptr ? from_device : static_cast<const char*>(from), bytes});
  // A copy of pageable memory makes the host wait. A copy within a GPU waits only for earlier copies.
  if (!is_pinned && (is_pageable || pending_copies.size() == 1)) finish_copies();
  return cudaSuccess;
}
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  return ++standin_default_stream_copies, cudaMemcpyAsync(to, from, bytes, kind, nullptr);
}

cudaError_t cudaGetDeviceCount(int* count) { return *count = 2, cudaSuccess; }
cudaError_t cudaGetDevice(int* device) { return *device = current_device, cudaSuccess; }
cudaError_t cudaSetDevice(int device) { return current_device = device, cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return *version = 13000, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { return *version = 13000, cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) { return "stand-in error"; }
const char* cudaGetErrorName(cudaError_t) { return "stand-in error"; }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int) {
  *card = {};
  std::strcpy(card->name, "Stand-in H100");
  card->major = 9;
  card->totalGlobalMem = standin_capacity;
  card->multiProcessorCount = 132;
  card->warpSize = 32;
  card->maxThreadsPerBlock = card->maxThreadsDim[0] = card->maxThreadsDim[1] = 1024;
  card->maxThreadsDim[2] = 64;
  card->maxThreadsPerMultiProcessor = 2048;
  card->maxGridSize[0] = 2147483647;
  card->maxGridSize[1] = card->maxGridSize[2] = 65535;
  card->sharedMemPerBlock = 49152;
  card->sharedMemPerBlockOptin = 232448;
  card->sharedMemPerMultiprocessor = 233472;
  card->regsPerBlock = card->regsPerMultiprocessor = 65536;
  card->l2CacheSize = 50 << 20;
  card->maxBlocksPerMultiProcessor = 32;
  return cudaSuccess;
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = 9; break;
    case cudaDevAttrComputeCapabilityMinor: *value = 0; break;
    case cudaDevAttrMultiProcessorCount: *value = 132; break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: *value = 232448; break;
    case cudaDevAttrMaxGridDimX: *value = 2147483647; break;
    case cudaDevAttrWarpSize: *value = 32; break;
    default: *value = 1024;
  }
  return cudaSuccess;
}
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->ptxVersion = attributes->binaryVersion = 90;
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  return cudaSuccess;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t,
                                                                   unsigned) {
  return *blocks = 2, cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return *least = 0, *greatest = -5, cudaSuccess;
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return *stream = static_cast<cudaStream_t>(std::malloc(8)), cudaSuccess;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return *status = cudaStreamCaptureStatusNone, cudaSuccess;
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t, cudaStreamCaptureStatus* status, unsigned long long*,
                                     cudaGraph_t*, const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t*) {
  return *status = cudaStreamCaptureStatusNone, cudaSuccess;
}
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return *event = reinterpret_cast<cudaEvent_t>(new Event()), cudaSuccess;
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  std::scoped_lock lock(mutex);
  return *reinterpret_cast<Event*>(event) = {waits, std::max(streams[stream], standin_seconds)}, cudaSuccess;
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}
cudaError_t cudaEventQuery(cudaEvent_t event) {
  const Event& recorded = *reinterpret_cast<Event*>(event);
  const bool is_pending =
      recorded.seconds > standin_seconds || (standin_host_is_ahead != 0 && recorded.waits == waits);
  return is_pending ? cudaErrorNotReady : cudaSuccess;
}
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  std::scoped_lock lock(mutex);
  return streams[stream] = std::max(streams[stream], reinterpret_cast<Event*>(event)->seconds), cudaSuccess;
}
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
  return *milliseconds = 1, cudaSuccess;
}
cudaError_t cudaDeviceSynchronize() { return wait_until(end_of_all_work()); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return wait_until(reinterpret_cast<Event*>(event)->seconds);
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  std::scoped_lock lock(mutex);
  return wait_until(streams[stream]);
}

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
  return ++standin_launches, cudaSuccess;
}
int __cudaLaunchKernel() { return ++standin_launches, 0; }

int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* active) { return *flags = 0, *active = 1, 0; }
int cuCtxGetCurrent(void** context) { return *context = &waits, 0; }
// What Triton asks of the driver. The two APIs number a device's attributes alike.
int cuDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  return cudaDeviceGetAttribute(value, attribute, device);
}
int cuFuncGetAttribute(int* value, int attribute, void*) {
  constexpr int kMostThreads = 0;
  return *value = attribute == kMostThreads ? 1024 : 0, 0;
}
int cuModuleLoadData(void** module, const void*) { return *module = &waits, 0; }
int cuModuleGetFunction(void** function, void*, const char*) { return *function = &waits, 0; }
int cuPointerGetAttribute(void** on_device, int, void* pointer) { return *on_device = pointer, 0; }
int cuLaunchKernelEx() { return ++standin_launches, 0; }
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (*function == nullptr) *function = reinterpret_cast<void*>(succeed);
  if (result != nullptr) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}
cublasStatus_t cublasCreate_v2(cublasHandle_t* handle) {
  return *handle = static_cast<cublasHandle_t>(std::malloc(8)), CUBLAS_STATUS_SUCCESS;
}
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatmulPreference_t, int,
                                              cublasLtMatmulHeuristicResult_t*, int* found) {
  return *found = 1, CUBLAS_STATUS_SUCCESS;
}

}  // extern "C"
