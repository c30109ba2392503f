// The part of CUDA's runtime, driver and cuBLAS that torch calls. Memory is the host's, and copies are real.
// Kernels compute nothing: torch.cuda._sleep(n) takes n nanoseconds, and every other one takes no time.
#include <driver_types.h>
#include <pthread.h>
#include <sys/mman.h>

#include <cstdio>
#include <cstring>
#include <map>
#include <set>

#include "streams.h"

namespace {

struct Event {
  bool timed;
  Stamp stamp;
  Graph* graph = nullptr;  // set if it was last recorded during a capture
};
struct Launch {
  dim3 grid, block;
  size_t shared;
  void* stream;
};
using Blocks = std::map<const char*, size_t>;

// These are never destroyed, since torch still calls in while the process exits.
auto& tables_lock = *new std::mutex;
auto& all_streams = *new std::vector<Stream*>;
auto& device_memory = *new Blocks;
auto& pinned_memory = *new Blocks;
auto& sleep_kernels = *new std::set<const void*>;
auto& barrier_kernels = *new std::set<const void*>;
auto& loaded_kernels = *new std::set<const void*>;

std::atomic<bool> started, forked, asserted;
std::atomic<long> contexts;  // a bit for each device that this process has touched
std::atomic<long> host_waits, stream_waits, streams_made, events_made, captured_records, calls_after_fork;
std::atomic<Graph*> capture;
thread_local int current_device, capture_mode = cudaStreamCaptureModeGlobal;
thread_local Launch launch;

// As in CUDA, a child cannot use a driver that its parent has started.
int enter() {
  if (!started.exchange(true)) pthread_atfork(nullptr, nullptr, [] { forked = true; });
  calls_after_fork += forked;
  return forked ? cudaErrorInitializationError : cudaSuccess;
}

// A query or a wait ruins a capture under way, unless the modes of the capture and of this thread allow it.
int check_capture() {
  Graph* graph = capture;
  if (!graph || capture_mode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
  bool refused = graph->thread == std::this_thread::get_id()
                     ? graph->mode != cudaStreamCaptureModeRelaxed
                     : graph->mode == cudaStreamCaptureModeGlobal && capture_mode == cudaStreamCaptureModeGlobal;
  if (refused) graph->invalidated = true;
  return refused ? cudaErrorStreamCaptureUnsupported : cudaSuccess;
}

#define CHECK(call) \
  if (int error = call) return error
#define NEEDS_DRIVER \
  CHECK(enter());    \
  CHECK(asserted ? cudaErrorAssert : cudaSuccess)
#define NEEDS_CONTEXT \
  NEEDS_DRIVER;       \
  contexts |= 1 << current_device
#define DOES_NOTHING(name) \
  int name() { return cudaSuccess; }

Stream* new_stream() {
  std::lock_guard guard(tables_lock);
  return all_streams.emplace_back(new Stream);
}

bool within(Blocks& blocks, const void* address) {
  std::lock_guard guard(tables_lock);
  auto block = blocks.upper_bound((const char*)address);
  if (block == blocks.begin()) return false;
  --block;
  return (const char*)address < block->first + block->second;
}

int allocate(Blocks& blocks, void** address, size_t size) {
  NEEDS_CONTEXT;
  *address = mmap(nullptr, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  std::lock_guard guard(tables_lock);
  blocks[(char*)*address] = size;
  return cudaSuccess;
}

void wait_for_every_stream() {
  std::unique_lock guard(tables_lock);
  std::vector streams(all_streams);
  guard.unlock();
  for (Stream* stream : streams)
    if (!stream->capturing()) await(stream->stamp());
}

// CUDA loads a kernel at its first launch, and the host then waits for all that the device is running.
void load_kernel(const void* kernel) {
  std::unique_lock guard(tables_lock);
  bool is_new = loaded_kernels.insert(kernel).second;
  guard.unlock();
  if (is_new) wait_for_every_stream();
}

// Symmetric memory's barrier. A rank's signal is the time of its arrival, in microseconds, and never 0.
Task barrier(std::atomic<uint32_t>** pads, int channel, int rank, int size) {
  return [=](long& clock) {
    uint32_t arrived = clock / 1000 | 1;
    int32_t waited = 0;
    for (int peer = 0; peer < size; peer++) {
      while (pads[peer][size * channel + rank]) sleep_ns(100'000);
      pads[peer][size * channel + rank] = arrived;
    }
    for (int peer = 0; peer < size; peer++) {
      while (!pads[rank][size * channel + peer]) sleep_ns(100'000);
      waited = std::max(waited, int32_t(pads[rank][size * channel + peer].exchange(0) - arrived));
    }
    clock += waited * 1000l + 5'000;
  };
}

int run_kernel(const void* kernel, void** arguments, void* stream) {
  NEEDS_CONTEXT;
  load_kernel(kernel);
  if (sleep_kernels.count(kernel)) stream_of(stream)->push([ns = *(long*)arguments[0]](long& clock) { clock += ns; });
  auto number = [=](int at) { return *(int*)arguments[at]; };
  if (barrier_kernels.count(kernel))
    stream_of(stream)->push(barrier(*(std::atomic<uint32_t>***)arguments[0], number(1), number(2), number(3)));
  return cudaSuccess;
}

int wait_on_host(Stream* stream) {
  CHECK(check_capture());
  ++host_waits;
  await(stream->stamp());
  return cudaSuccess;
}

}  // namespace

// The handles 0 to 2 are CUDA's names for a default stream.
Stream* stream_of(const void* handle) {
  static Stream* default_stream = new_stream();
  return uintptr_t(handle) <= 2 ? default_stream : (Stream*)handle;
}

extern "C" {

// Counters, which tests read through ctypes

long fake_contexts() { return contexts; }
long fake_host_waits() { return host_waits; }
long fake_stream_waits() { return stream_waits; }
long fake_streams_made() { return streams_made; }
long fake_events_made() { return events_made; }
long fake_captured_records() { return captured_records; }
long fake_calls_after_fork() { return calls_after_fork; }

// As if a kernel had failed an assertion: every later call that needs the device gives that error.
long fake_fail_assertion() { return asserted = true; }

// Devices

// The host has FAKE_CUDA_DEVICES, by default 8. A list of visible ones ends at the first that the host lacks.
int nvmlDeviceGetCount_v2(int* count) {
  const char* present = getenv("FAKE_CUDA_DEVICES");
  *count = present ? atoi(present) : 8;
  return 0;
}

int cudaGetDeviceCount(int* count) {
  CHECK(enter());
  const char* list = getenv("CUDA_VISIBLE_DEVICES");
  int on_host, id, used;
  nvmlDeviceGetCount_v2(&on_host);
  *count = list ? 0 : on_host;
  for (; list && sscanf(list, "%d%n", &id, &used) == 1 && 0 <= id && id < on_host; ++*count) list += used + (list[used] == ',');
  return *count ? cudaSuccess : cudaErrorNoDevice;
}

int cudaGetDevice(int* device) { CHECK(enter()); *device = current_device; return 0; }
int cudaSetDevice(int device) { current_device = device; CHECK(enter()); contexts |= 1 << device; return 0; }
int cudaDriverGetVersion(int* version) { *version = 13020; return 0; }
int cudaRuntimeGetVersion(int* version) { *version = 13020; return 0; }
int cudaDeviceGetAttribute(int* value, int, int) { *value = 1024; return 0; }
int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { *least = 0; *greatest = -3; return 0; }
int cudaMemGetInfo(size_t* free, size_t* total) { NEEDS_CONTEXT; *free = *total = 80ul << 30; return 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned*, int* active) { *active = contexts >> device & 1; return 0; }
int cuCtxGetCurrent(void** context) { *context = &contexts; return 0; }
int cudaGetLastError() { return asserted ? cudaErrorAssert : cudaSuccess; }
int cudaPeekAtLastError() { return cudaGetLastError(); }

int cudaDeviceGetPCIBusId(char* text, int size, int device) {
  snprintf(text, size, "0000:0%d:00.0", device);
  return 0;
}

int cudaGetDeviceProperties(cudaDeviceProp* found, int) {
  *found = {};
  strcpy(found->name, "Fake GPU");
  found->major = 9;
  found->totalGlobalMem = 80ul << 30;
  found->multiProcessorCount = 132;
  found->warpSize = 32;
  found->maxThreadsPerBlock = 1024;
  found->maxThreadsPerMultiProcessor = 2048;
  found->sharedMemPerBlock = 48 << 10;
  found->sharedMemPerBlockOptin = 227 << 10;
  for (int axis = 0; axis < 3; axis++) {
    found->maxThreadsDim[axis] = 1024;
    found->maxGridSize[axis] = axis ? 65535 : INT32_MAX;
  }
  return 0;
}

int cudaDeviceSynchronize() {
  NEEDS_CONTEXT;
  CHECK(check_capture());
  ++host_waits;
  wait_for_every_stream();
  return 0;
}

// Memory

int cudaMalloc(void** address, size_t size) { return allocate(device_memory, address, size); }
int cudaHostAlloc(void** address, size_t size, unsigned) { return allocate(pinned_memory, address, size); }
int cudaMallocHost(void** address, size_t size) { return allocate(pinned_memory, address, size); }

// Once a test has given it a length, this waits for the device, as in CUDA, and then takes that long.
std::atomic<long> free_ns;
void fake_set_free_ns(long ns) { free_ns = ns; }
int cudaFree() {
  if (free_ns) wait_for_every_stream();
  sleep_ns(free_ns);
  return 0;
}
DOES_NOTHING(cudaFreeHost)

int cudaPointerGetAttributes(cudaPointerAttributes* found, const void* address) {
  *found = {};
  found->device = current_device;
  found->type = within(device_memory, address)   ? cudaMemoryTypeDevice
                : within(pinned_memory, address) ? cudaMemoryTypeHost
                                                 : cudaMemoryTypeUnregistered;
  return 0;
}

int cudaMemcpyAsync(void* to, const void* from, size_t size, int, void* stream) {
  NEEDS_CONTEXT;
  stream_of(stream)->push([=](long&) { memmove(to, from, size); });
  auto pageable = [](const void* at) { return !within(device_memory, at) && !within(pinned_memory, at); };
  if (pageable(to) || pageable(from)) await(stream_of(stream)->stamp());
  return 0;
}

int cudaMemsetAsync(void* to, int value, size_t size, void* stream) {
  NEEDS_CONTEXT;
  stream_of(stream)->push([=](long&) { memset(to, value, size); });
  return 0;
}

int cudaMemcpy(void* to, const void* from, size_t size, int kind) { return cudaMemcpyAsync(to, from, size, kind, nullptr); }
int cudaMemset(void* to, int value, size_t size) { memset(to, value, size); return 0; }

// Streams

int cudaStreamCreate(Stream** stream) { NEEDS_CONTEXT; ++streams_made; *stream = new_stream(); return 0; }
int cudaStreamCreateWithFlags(Stream** stream) { return cudaStreamCreate(stream); }
int cudaStreamCreateWithPriority(Stream** stream) { return cudaStreamCreate(stream); }
int cudaStreamGetPriority(void*, int* priority) { *priority = 0; return 0; }
int cudaStreamSynchronize(void* stream) { NEEDS_DRIVER; return wait_on_host(stream_of(stream)); }
DOES_NOTHING(cudaStreamDestroy)

int cudaStreamQuery(void* stream) {
  NEEDS_DRIVER;
  CHECK(check_capture());
  return stream_of(stream)->idle() ? cudaSuccess : cudaErrorNotReady;
}

int cudaStreamWaitEvent(void* stream, Event* event) {
  NEEDS_DRIVER;
  ++stream_waits;
  if (event->graph && event->graph->open) stream_of(stream)->graph = event->graph;  // it joins the capture
  else if (!stream_of(stream)->capturing()) stream_of(stream)->wait_for(std::atomic_load(&event->stamp));
  return 0;
}

int cudaLaunchHostFunc(void* stream, void (*function)(void*), void* data) {
  stream_of(stream)->push([=](long&) { function(data); });
  return 0;
}

// Events

int cudaEventCreateWithFlags(Event** event, unsigned flags) {
  NEEDS_CONTEXT;
  ++events_made;
  *event = new Event{!(flags & cudaEventDisableTiming)};
  return 0;
}
int cudaEventCreate(Event** event) { return cudaEventCreateWithFlags(event, 0); }
int cudaEventDestroy(Event* event) { NEEDS_DRIVER; delete event; return 0; }

int cudaEventRecord(Event* event, void* handle) {
  NEEDS_DRIVER;
  Stream* stream = stream_of(handle);
  event->graph = stream->capturing() ? stream->graph : nullptr;
  captured_records += stream->capturing();
  std::atomic_store(&event->stamp, stream->capturing() ? Stamp() : stream->stamp());
  return 0;
}
int cudaEventRecordWithFlags(Event* event, void* stream) { return cudaEventRecord(event, stream); }

int cudaEventQuery(Event* event) {
  NEEDS_CONTEXT;
  CHECK(check_capture());
  if (event->graph && event->graph->open) return cudaErrorCapturedEvent;
  Stamp stamp = std::atomic_load(&event->stamp);
  return stamp && !*stamp ? cudaErrorNotReady : cudaSuccess;
}

int cudaEventSynchronize(Event* event) {
  NEEDS_DRIVER;
  CHECK(check_capture());
  ++host_waits;
  await(std::atomic_load(&event->stamp));
  return 0;
}

int cudaEventElapsedTime(float* ms, Event* start, Event* end) {
  NEEDS_DRIVER;
  if (!start->timed || !end->timed || !start->stamp || !end->stamp) return cudaErrorInvalidResourceHandle;
  if (!*start->stamp || !*end->stamp) return cudaErrorNotReady;
  *ms = (*end->stamp - *start->stamp) / 1e6;
  return 0;
}

// Graphs. One capture can be under way at a time.

int cudaThreadExchangeStreamCaptureMode(int* mode) { std::swap(*mode, capture_mode); return 0; }
int cuThreadExchangeStreamCaptureMode(int* mode) { return cudaThreadExchangeStreamCaptureMode(mode); }
DOES_NOTHING(hipThreadExchangeStreamCaptureMode)  // until February 2026, HIP's queries ignored the thread's mode

int cudaStreamBeginCapture(void* stream, int mode) {
  NEEDS_CONTEXT;
  capture = stream_of(stream)->graph = new Graph{{}, mode, std::this_thread::get_id()};
  return 0;
}

int cudaStreamEndCapture(void* stream, Graph** graph) {
  *graph = stream_of(stream)->graph;
  (*graph)->open = false;
  capture = nullptr;
  return (*graph)->invalidated ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
}

int cudaStreamGetCaptureInfo(void* handle, int* status, unsigned long long* id, Graph** graph, void** nodes,
                             void** edges, size_t* count) {
  NEEDS_DRIVER;
  Stream* stream = stream_of(handle);
  *status = stream->capturing() ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  if (id) *id = uintptr_t(stream->graph);
  if (graph) *graph = stream->graph;
  if (nodes) *nodes = nullptr;
  if (edges) *edges = nullptr;
  if (count) *count = 0;
  return 0;
}

int cudaStreamIsCapturing(void* stream, int* status) {
  return cudaStreamGetCaptureInfo(stream, status, nullptr, nullptr, nullptr, nullptr, nullptr);
}

int cudaGraphLaunch(Graph* graph, void* stream) {
  for (const Task& task : graph->tasks) stream_of(stream)->push(task);
  return 0;
}

int cudaGraphGetNodes(Graph* graph, void*, size_t* count) { *count = graph->tasks.size(); return 0; }
int cudaGraphInstantiateWithFlags(Graph** runnable, Graph* graph) { *runnable = graph; return 0; }
int cudaUserObjectCreate(void** object, void* data) { *object = data; return 0; }
DOES_NOTHING(cudaGraphRetainUserObject)
DOES_NOTHING(cudaUserObjectRelease)
DOES_NOTHING(cudaGraphDestroy)
DOES_NOTHING(cudaGraphExecDestroy)

// Kernels

void* __cudaRegisterFatBinary(void* binary) { return binary; }
DOES_NOTHING(__cudaRegisterFatBinaryEnd)
DOES_NOTHING(__cudaUnregisterFatBinary)
DOES_NOTHING(__cudaRegisterVar)

void __cudaRegisterFunction(void*, const void* kernel, char*, const char* name) {
  if (strstr(name, "spin_kernel")) sleep_kernels.insert(kernel);
  if (strstr(name, "symmetric_memory") && strstr(name, "14barrier_kernel")) barrier_kernels.insert(kernel);
}

int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void* stream) {
  launch = {grid, block, shared, stream};
  return 0;
}

int __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void** stream) {
  std::tie(*grid, *block, *shared, *stream) = std::tie(launch.grid, launch.block, launch.shared, launch.stream);
  return 0;
}

int cudaLaunchKernel(const void* kernel, dim3, dim3, void** arguments, size_t, void* stream) {
  return run_kernel(kernel, arguments, stream);
}

int __cudaLaunchKernel(const void* kernel, dim3, dim3, void** arguments, size_t, void* stream) {
  return run_kernel(kernel, arguments, stream);
}

int __cudaGetKernel(const void** handle, const void* kernel) { *handle = kernel; return 0; }
int cudaFuncGetAttributes(cudaFuncAttributes* found) { *found = {}; found->maxThreadsPerBlock = 1024; found->binaryVersion = 90; return 0; }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) { *blocks = 1; return 0; }
int cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks) { *blocks = 1; return 0; }
DOES_NOTHING(cudaLaunchKernelExC)
DOES_NOTHING(cudaFuncSetAttribute)

// cuBLAS. With DISABLE_ADDMM_CUDA_LT=1, linear layers come here.

int cublasCreate_v2(void** handle) { *handle = malloc(1); return 0; }
DOES_NOTHING(cublasDestroy_v2)
DOES_NOTHING(cublasSetStream_v2)
DOES_NOTHING(cublasSetWorkspace_v2)
DOES_NOTHING(cublasSetMathMode)
DOES_NOTHING(cublasGetMathMode)
DOES_NOTHING(cublasSetSmCountTarget)
DOES_NOTHING(cublasSgemm_v2)
DOES_NOTHING(cublasSgemv_v2)
DOES_NOTHING(cublasGemmEx)
DOES_NOTHING(cublasSgemmStridedBatched)
DOES_NOTHING(cublasGemmStridedBatchedEx)
}
