// The driver's virtual memory, from which torch builds symmetric memory. An allocation is a file in memory,
// which another rank maps once torch has sent it the descriptor.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>

namespace {
constexpr int NOT_SUPPORTED = 801;
int unsupported() { return NOT_SUPPORTED; }
}  // namespace

extern "C" {

int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long, int* status) {
  if (!(*function = dlsym(RTLD_DEFAULT, name))) *function = (void*)unsupported;
  if (status) *status = 0;
  return 0;
}

int cuGetErrorString(int, const char** text) { *text = "the fake driver lacks this"; return 0; }
int cuDeviceGet(int* device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetAttribute(int* value, int, int) { *value = 0; return 0; }  // no multicast and no fabric
int cuCtxSetCurrent() { return 0; }
int cuMemGetAllocationGranularity(size_t* size) { *size = 2 << 20; return 0; }
int cuMemCreate(uint64_t* handle, size_t size) { return ftruncate(*handle = memfd_create("fake-cuda", 0), size); }
int cuMemExportToShareableHandle(int* file, uint64_t handle) { *file = dup(handle); return 0; }
int cuMemImportFromShareableHandle(uint64_t* handle, intptr_t file) { *handle = dup(file); return 0; }
int cuMemRelease(uint64_t handle) { return close(handle); }
int cuMemSetAccess() { return 0; }
int cuMemUnmap() { return 0; }
int cuMemAddressFree() { return 0; }

// torch asks NVML whether the GPU is on a fabric, and requires these names to exist. The launcher asks it
// whether the GPU can be shared.
int nvmlInit_v2() { return getenv("FAKE_NO_NVML") ? NOT_SUPPORTED : 0; }
int nvmlDeviceGetHandleByIndex_v2() { return 0; }
int nvmlDeviceGetComputeMode(void*, int* mode) { *mode = 0; return 0; }
int nvmlDeviceGetHandleByPciBusId_v2(const char*, void** device) { *device = (void*)unsupported; return 0; }
int nvmlDeviceGetGpuFabricInfoV() { return 0; }  // the caller's "not supported" stays
int nvmlDeviceGetNvLinkRemoteDeviceType() { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return NOT_SUPPORTED; }
int nvmlDeviceGetComputeRunningProcesses() { return NOT_SUPPORTED; }
int nvmlSystemGetCudaDriverVersion_v2(int* version) { *version = 13020; return 0; }

int cudaMalloc(void** address, size_t size);
int cuMemAddressReserve(void** address, size_t size) { return cudaMalloc(address, size); }

int cuMemMap(void* address, size_t size, size_t offset, uint64_t handle) {
  return mmap(address, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, handle, offset) == MAP_FAILED;
}
}
