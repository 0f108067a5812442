/* Preloaded in place of CUDA's driver, its runtime and cuBLAS: one H100 that does nothing.
 *
 * This file defines the functions whose results torch or Triton reads. idle_cuda.py generates all
 * other functions, which only report success and, if they would launch a kernel, count a launch.
 * Device memory is a range of addresses with nothing behind it.
 */
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define MEMORY (80ul << 30)
#define FIRST_ADDRESS (1ul << 56) /* beyond any host address */
#define ANSWER(place, value) { *(place) = (value); return 0; }

static void (*on_host_wait)(void);
void report_host_waits(void (*callback)(void)) { on_host_wait = callback; }
static int host_wait(void) { if (on_host_wait) on_host_wait(); return 0; }

/* Each thread counts the work that it has queued: kernels, copies and fills. */
static __thread long launches;
static long launches_of_all_threads;
long launches_by_this_thread(void) { return launches; }
long launches_by_all_threads(void) { return launches_of_all_threads; }
int count_launch(void) {
  launches++;
  __atomic_fetch_add(&launches_of_all_threads, 1, __ATOMIC_RELAXED);
  return 0;
}

static void *reserve(size_t size) {
  static uintptr_t next = FIRST_ADDRESS;
  return (void *)__atomic_fetch_add(&next, (size | ((2 << 20) - 1)) + 1, __ATOMIC_RELAXED);
}
static int on_device(const void *address) { return (uintptr_t)address >= FIRST_ADDRESS; }

/* An offloaded optimizer pins more memory than this machine may have, and its values do not
 * matter here. So a large pinned block consists of views of one small piece of real memory. */
#define PIECE (8ul << 20)
static void *pin(size_t size) {
  if (size <= PIECE) return calloc(size, 1);
  static int file = -1;
  if (file < 0 && ftruncate(file = memfd_create("pinned", MFD_CLOEXEC), PIECE)) abort();
  char *block = mmap(NULL, size + PIECE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  for (size_t start = 0; start < size; start += PIECE)
    mmap(block + start, PIECE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED | MAP_POPULATE, file, 0);
  return block;
}

/* Whatever the host reads back is zero. */
static int copy(void *to, const void *from, size_t size) {
  if (!on_device(to)) on_device(from) ? memset(to, 0, size) : memmove(to, from, size);
  return count_launch();
}

static const struct cudaDeviceProp H100 = {
  .name = "do-nothing stand-in", .major = 9, .totalGlobalMem = MEMORY,
  .multiProcessorCount = 132, .warpSize = 32, .l2CacheSize = 50 << 20, .memoryBusWidth = 5120,
  .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048, .maxBlocksPerMultiProcessor = 32,
  .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {2147483647, 65535, 65535},
  .regsPerBlock = 65536, .regsPerMultiprocessor = 65536, .sharedMemPerBlock = 49152,
  .sharedMemPerBlockOptin = 232448, .sharedMemPerMultiprocessor = 233472, .unifiedAddressing = 1,
};

/* The driver and the runtime number attributes alike. */
static int attribute(int which) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return H100.major;
    case cudaDevAttrComputeCapabilityMinor: return H100.minor;
    case cudaDevAttrMultiProcessorCount: return H100.multiProcessorCount;
    case cudaDevAttrWarpSize: return H100.warpSize;
    case cudaDevAttrMaxThreadsPerBlock: return H100.maxThreadsPerBlock;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return H100.maxThreadsPerMultiProcessor;
    case cudaDevAttrMaxGridDimX: return H100.maxGridSize[0];
    case cudaDevAttrMaxRegistersPerBlock: return H100.regsPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlock: return H100.sharedMemPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return H100.sharedMemPerBlockOptin;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return H100.sharedMemPerMultiprocessor;
    default: return 1;
  }
}

/* The runtime. */
cudaError_t cudaGetDeviceCount(int *count) ANSWER(count, 1)
cudaError_t cudaGetDevice(int *device) ANSWER(device, 0)
cudaError_t cudaDriverGetVersion(int *version) ANSWER(version, CUDA_VERSION)
cudaError_t cudaRuntimeGetVersion(int *version) ANSWER(version, CUDART_VERSION)
cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *all, int _) ANSWER(all, H100)
cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr which, int _) ANSWER(value, attribute(which))
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *most) { *least = 0; ANSWER(most, -3) }
cudaError_t cudaMemGetInfo(size_t *unused, size_t *all) { *unused = MEMORY; ANSWER(all, MEMORY) }
cudaError_t cudaMalloc(void **address, size_t size) ANSWER(address, reserve(size))
cudaError_t cudaHostAlloc(void **address, size_t size, unsigned _) ANSWER(address, pin(size))
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind _, cudaStream_t __) { return copy(to, from, size); }
cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind _) { return copy(to, from, size) + host_wait(); }
cudaError_t cudaStreamSynchronize(cudaStream_t _) { return host_wait(); }
cudaError_t cudaEventSynchronize(cudaEvent_t _) { return host_wait(); }
cudaError_t cudaDeviceSynchronize(void) { return host_wait(); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned _, int __) ANSWER(stream, reserve(1))
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned _) ANSWER(event, reserve(1))
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t _, cudaEvent_t __) ANSWER(milliseconds, 10)
cudaError_t cudaStreamIsCapturing(cudaStream_t _, enum cudaStreamCaptureStatus *status) ANSWER(status, 0)
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t _, enum cudaStreamCaptureStatus *status, unsigned long long *id, cudaGraph_t *graph, const cudaGraphNode_t **nodes, const cudaGraphEdgeData **edges, size_t *count) ANSWER(status, 0)
cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *found, const void *address) ANSWER(found, (struct cudaPointerAttributes){.type = on_device(address) ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered})
cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *found, const void *_) ANSWER(found, ((struct cudaFuncAttributes){.ptxVersion = 90, .binaryVersion = 90, .maxThreadsPerBlock = 1024, .numRegs = 32}))
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *_, int __, size_t ___, unsigned ____) ANSWER(blocks, 2)
cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned _, unsigned long long __, enum cudaDriverEntryPointQueryResult *status) { *function = dlsym(RTLD_DEFAULT, name); ANSWER(status, 0) }

/* The driver, for Triton and for the kernels that torch builds as it runs. */
CUresult cuDriverGetVersion(int *version) ANSWER(version, CUDA_VERSION)
CUresult cuDeviceGet(CUdevice *device, int _) ANSWER(device, 0)
CUresult cuDeviceGetCount(int *count) ANSWER(count, 1)
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice _) ANSWER(value, attribute(which))
CUresult cuDevicePrimaryCtxGetState(CUdevice _, unsigned *flags, int *active) { *flags = 0; ANSWER(active, 1) }
CUresult cuCtxGetCurrent(CUcontext *context) ANSWER(context, (void *)FIRST_ADDRESS)
CUresult cuCtxGetDevice(CUdevice *device) ANSWER(device, 0)
CUresult cuModuleLoad(CUmodule *module, const char *_) ANSWER(module, reserve(1))
CUresult cuModuleLoadData(CUmodule *module, const void *_) ANSWER(module, reserve(1))
CUresult cuModuleGetFunction(CUfunction *function, CUmodule _, const char *__) ANSWER(function, reserve(1))
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction _) ANSWER(value, which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0)
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute _, CUdeviceptr address) { *(CUdeviceptr *)value = address; return !on_device((void *)address); }

/* cuBLAS. */
int cublasCreate_v2(void **handle) ANSWER(handle, reserve(1))
int cublasLtCreate(void **handle) ANSWER(handle, reserve(1))
int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference, int wanted, void *results, int *found) ANSWER(found, 1)
