// A stand-in for libcuda with two GPUs. NVIDIA's header checks its signatures.
// It does a stream's work as late as it may, and fills new memory with NaN, to expose wrong order.
#include <cuda.h>
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "device.h"

#undef cuGraphAddKernelNode
#undef cuGraphExecKernelNodeSetParams

using Work = std::function<void()>;
struct CUstream_st { std::deque<Work> waiting; size_t done = 0; };
struct CUevent_st { CUstream stream = nullptr; size_t position = 0; };
struct CUgraph_st { std::vector<Work> nodes; };
struct CUgraphExec_st { std::vector<Work> nodes; };
struct CUfunc_st : simulator::Function {};

static std::recursive_mutex lock;
static thread_local int contexts = 0;
static std::map<CUdeviceptr, size_t> allocated, pinned;
static size_t in_use = 0;
static CUstream_st legacy;
static std::vector<CUstream> streams{&legacy};
// As on a GPU, a kernel's fault spoils all that follows it in the process.
static CUresult sticky = CUDA_SUCCESS;

#define IN_CONTEXT std::lock_guard<std::recursive_mutex> held(lock); \
  if (!contexts) return CUDA_ERROR_INVALID_CONTEXT
#define OK return CUDA_SUCCESS

static long setting(const char* name, long usual) { return getenv(name) ? atol(getenv(name)) : usual; }
static size_t capacity() { return setting("SIMULATED_MEMORY", 8l << 30); }
static CUstream resolved(CUstream stream) { return size_t(stream) <= 2 ? &legacy : stream; }

static bool holds(std::map<CUdeviceptr, size_t>& blocks, CUdeviceptr start, size_t size) {
  auto after = blocks.upper_bound(start);
  return after != blocks.begin() && start + size <= std::prev(after)->first + std::prev(after)->second;
}

bool simulator::is_allocated(uintptr_t start, size_t size) { return holds(allocated, start, size); }

static int most_shared() {
  long arch = setting("SIMULATED_ARCH", 86);
  return (arch == 75 ? 64 : arch == 80 ? 163 : arch == 90 ? 227 : 99) << 10;
}

static CUresult run_until(CUstream stream, size_t position) {
  bool fails = getenv("SIMULATE_FAILURE");
  for (; stream->done < position; ++stream->done) {
    Work work = stream->waiting.front();
    stream->waiting.pop_front();
    if (!fails && !sticky) work();
  }
  return fails ? CUDA_ERROR_LAUNCH_FAILED : sticky;
}
static size_t end_of(CUstream stream) { return stream->done + stream->waiting.size(); }

static CUresult node_of(const CUDA_KERNEL_NODE_PARAMS_v1& p, Work* node) {
  std::vector<unsigned> extents{p.gridDimX, p.gridDimY, p.gridDimZ, p.blockDimX, p.blockDimY, p.blockDimZ};
  for (unsigned extent : extents) if (!extent) return CUDA_ERROR_INVALID_VALUE;
  if (p.extra || 1ull * p.blockDimX * p.blockDimY * p.blockDimZ > std::min(p.func->most_threads, 1024u) ||
      p.blockDimZ > 64 || p.gridDimX >> 31 || p.gridDimY > 65535 || p.gridDimZ > 65535 ||
      p.sharedMemBytes > p.func->most_dynamic_bytes)
    return CUDA_ERROR_INVALID_VALUE;
  std::vector<unsigned long long> arguments(p.func->count);
  for (size_t i = 0; i < p.func->count; ++i) memcpy(&arguments[i], p.kernelParams[i], p.func->sizes[i]);
  *node = [=]() mutable { sticky = CUresult(simulator::launch(*p.func, arguments.data(), extents.data(), p.sharedMemBytes)); };
  OK;
}

extern "C" {
// Tests read these: the bytes sent to and from the host, the copies that blocked, and the graphs made.
size_t simulated_bytes = 0, simulated_blocking = 0, simulated_graphs = 0;

CUresult cuInit(unsigned) { OK; }
CUresult cuDriverGetVersion(int* version) { *version = setting("SIMULATED_DRIVER", 13000); OK; }
CUresult cuGetErrorString(CUresult status, const char** text) {
  *text = status == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : status == sticky ? simulator::last_fault : "simulated failure";
  OK;
}
CUresult cuDeviceGetCount(int* count) { *count = 2; OK; }
CUresult cuDeviceGet(CUdevice* device, int index) { *device = index; OK; }
CUresult cuDeviceGetName(char* name, int size, CUdevice) { strncpy(name, "Simulated", size); OK; }
CUresult cuDeviceTotalMem(size_t* size, CUdevice) { *size = capacity(); OK; }
CUresult cuMemGetInfo(size_t* free, size_t* total) { *free = (*total = capacity()) - in_use; OK; }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice device) {
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = setting("SIMULATED_UNITS", 132); OK;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = setting("SIMULATED_ARCH", 86) / 10; OK;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = setting("SIMULATED_ARCH", 86) % 10; OK;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = most_shared(); OK;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR: *value = 64 << 10; OK;
    case CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID: *value = 0; OK;
    case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID: *value = 7 + device; OK;
    default: return CUDA_ERROR_INVALID_VALUE;
  }
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { *context = CUcontext(8); OK; }
CUresult cuCtxPushCurrent(CUcontext) { ++contexts; OK; }
CUresult cuCtxPopCurrent(CUcontext*) { --contexts; OK; }

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  IN_CONTEXT;
  if (!size) return CUDA_ERROR_INVALID_VALUE;
  if (size > capacity() || in_use + size > capacity()) return CUDA_ERROR_OUT_OF_MEMORY;
  void* start = aligned_alloc(256, (size + 255) / 256 * 256);
  *address = CUdeviceptr(size < 1 << 26 ? memset(start, 0xff, size) : start);
  in_use += allocated[*address] = size;
  OK;
}
CUresult cuMemFree(CUdeviceptr address) {
  IN_CONTEXT;
  size_t size = allocated.at(address);
  in_use -= size, allocated.erase(address);
  free(size < 1 << 26 ? memset((void*)address, 0xff, size) : (void*)address);
  OK;
}
CUresult cuMemHostAlloc(void** address, size_t size, unsigned) {
  IN_CONTEXT;
  pinned[CUdeviceptr(*address = malloc(size))] = size;
  OK;
}
CUresult cuMemFreeHost(void* address) { IN_CONTEXT; pinned.erase(CUdeviceptr(address)); free(address); OK; }

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  IN_CONTEXT;
  streams.push_back(*stream = new CUstream_st);
  return flags == CU_STREAM_NON_BLOCKING ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuStreamSynchronize(CUstream stream) { IN_CONTEXT; return run_until(resolved(stream), end_of(resolved(stream))); }
CUresult cuCtxSynchronize() {
  IN_CONTEXT;
  for (CUstream stream : streams) if (CUresult status = run_until(stream, end_of(stream))) return status;
  OK;
}
CUresult cuEventCreate(CUevent* event, unsigned) { IN_CONTEXT; *event = new CUevent_st; OK; }
CUresult cuEventDestroy(CUevent event) { IN_CONTEXT; delete event; OK; }
CUresult cuEventRecord(CUevent event, CUstream stream) { IN_CONTEXT; *event = {resolved(stream), end_of(resolved(stream))}; OK; }
CUresult cuEventSynchronize(CUevent event) { IN_CONTEXT; return run_until(event->stream, event->position); }
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  IN_CONTEXT;
  resolved(stream)->waiting.push_back([mark = *event] { run_until(mark.stream, mark.position); });
  OK;
}

// As with a real driver, a copy is asynchronous only if the host's memory is pinned.
static CUresult transfer(void* to, const void* from, size_t size, CUstream stream, bool is_upload) {
  if (!holds(allocated, CUdeviceptr(is_upload ? to : from), size)) return CUDA_ERROR_INVALID_VALUE;
  (stream = resolved(stream))->waiting.push_back([=] { memcpy(to, from, size); });
  simulated_bytes += size;
  if (holds(pinned, CUdeviceptr(is_upload ? from : to), size)) OK;
  ++simulated_blocking;
  return run_until(stream, end_of(stream));
}
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream stream) {
  IN_CONTEXT;
  return transfer((void*)to, from, size, stream, true);
}
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t size, CUstream stream) {
  IN_CONTEXT;
  return transfer(to, (void*)from, size, stream, false);
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  IN_CONTEXT;
  if (!holds(allocated, to, size) || !holds(allocated, from, size)) return CUDA_ERROR_INVALID_VALUE;
  resolved(stream)->waiting.push_back([=] { memcpy((void*)to, (void*)from, size); });
  OK;
}

// The image is what the stand-in for nvcc writes: the path of a library.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  IN_CONTEXT;
  *module = CUmodule(dlopen((const char*)image, RTLD_NOW));
  return *module ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}
CUresult cuModuleUnload(CUmodule module) { dlclose(module); OK; }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  *function = CUfunction(dlsym(module, ("simulated_" + std::string(name)).c_str()));
  return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) {
  bool fits = function->static_bytes + value <= size_t(most_shared());
  if (which != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES || !fits) return CUDA_ERROR_INVALID_VALUE;
  function->most_dynamic_bytes = value;
  OK;
}

CUresult cuGraphCreate(CUgraph* graph, unsigned) { *graph = new CUgraph_st; OK; }
CUresult cuGraphDestroy(CUgraph graph) { delete graph; OK; }
CUresult cuGraphAddKernelNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after,
                              size_t count, const CUDA_KERNEL_NODE_PARAMS_v1* given) {
  IN_CONTEXT;
  size_t before = graph->nodes.size();
  if (!(before ? count == 1 && size_t(*after) == before : count == 0)) return CUDA_ERROR_INVALID_VALUE;
  *node = CUgraphNode(before + 1);
  return node_of(*given, &graph->nodes.emplace_back());
}
CUresult cuGraphInstantiateWithFlags(CUgraphExec* ready, CUgraph graph, unsigned long long) {
  IN_CONTEXT;
  *ready = new CUgraphExec_st{graph->nodes};
  ++simulated_graphs;
  OK;
}
CUresult cuGraphExecKernelNodeSetParams(CUgraphExec ready, CUgraphNode node,
                                        const CUDA_KERNEL_NODE_PARAMS_v1* given) {
  IN_CONTEXT;
  return node_of(*given, &ready->nodes.at(size_t(node) - 1));
}
CUresult cuGraphExecDestroy(CUgraphExec ready) { delete ready; OK; }
CUresult cuGraphLaunch(CUgraphExec ready, CUstream stream) {
  IN_CONTEXT;
  stream->waiting.insert(stream->waiting.end(), ready->nodes.begin(), ready->nodes.end());
  OK;
}
}
