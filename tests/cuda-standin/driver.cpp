// The part of the CUDA driver API that this crate and its tests call, as cuda.h describes it.
//
// Work on a stream runs only when something waits for it, so a missing wait shows as stale data.
//
//   STANDIN_PTX=FILE            runs this PTX in place of the image's
//   STANDIN_BUG=3               is what that PTX reads from %envreg0
//   STANDIN_CUDA_VERSION=12000  makes the driver an older one
//   STANDIN_MISREADS='A B'      makes the device a faulty one, which runs the instruction B for A
#include <chrono>
#include <cstdio>
#include <cstring>
#include <deque>
#include <fstream>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <sstream>
#include <utility>

#include "standin.h"

namespace standin {

Variables variables;

namespace {

using Clock = std::chrono::steady_clock;
using Work = std::function<void()>;
using Graph = std::vector<Work>;

// The first CUDA version that can compile the image's PTX.
constexpr int PTX_CUDA_VERSION = 12020;
constexpr int RELAXED_CAPTURE = 2;

std::recursive_mutex driver_lock;
// As on a GPU, the first fault spoils the context for the rest of the process.
Result sticky = SUCCESS;

Result report(const Fault& fault) {
  fprintf(stderr, "stand-in driver: %s\n", fault.what.c_str());
  return fault.code;
}

struct Context {
  int ordinal;
};
Context contexts[2] = {{0}, {1}};
thread_local Context* current_context;

struct Stream {
  Context* context;
  std::deque<Work> queue;
  uint64_t queued = 0, done = 0;
  std::unique_ptr<Graph> capture;

  Result push(Work work) {
    if (capture) {
      capture->push_back(std::move(work));
    } else {
      queue.push_back(std::move(work));
      queued++;
    }
    return sticky;
  }

  void run_until(uint64_t position) {
    while (done < position && !queue.empty()) {
      const Work work = std::move(queue.front());
      queue.pop_front();
      try {
        if (!sticky) work();
      } catch (const Fault& fault) {
        sticky = report(fault);
      }
      done++;
    }
  }
};
std::map<uint64_t, Stream> streams;

// 0 and 1 both name the default stream of whichever context is current.
Stream& stream(uint64_t handle) {
  const uint64_t key = handle > 1 ? handle : 2 + current_context->ordinal;
  return streams.try_emplace(key, current_context).first->second;
}

struct Event {
  Context* context;
  Stream* stream = nullptr;
  uint64_t position = 0;
  std::shared_ptr<Clock::time_point> time = std::make_shared<Clock::time_point>();

  void wait() const {
    if (stream) stream->run_until(position);
  }
};

// While a thread captures a graph, it may not wait or allocate outside a stream, unless it relaxes the rule.
thread_local int open_captures, capture_mode;
bool capture_forbids() { return open_captures > 0 && capture_mode != RELAXED_CAPTURE; }

// One pool stands for all. Its threshold counts the memory that is in use too.
uint64_t pool_used, pool_threshold;
std::set<uint64_t> owned_by_graphs;

Result after_waiting() {
  variables.pool_reserved = std::min(variables.pool_reserved, std::max(pool_used, pool_threshold));
  return sticky;
}

Result finish(Stream& waited) {
  if (waited.capture || capture_forbids()) return STREAM_CAPTURE_UNSUPPORTED;
  waited.run_until(waited.queued);
  return after_waiting();
}

Result finish_all() {
  if (capture_forbids()) return STREAM_CAPTURE_UNSUPPORTED;
  for (auto& [handle, each] : streams) each.run_until(each.queued);
  return after_waiting();
}

struct Module {
  std::string ptx;
  std::map<std::string, Kernel> kernels;
};

int cuda_version() { return getenv("STANDIN_CUDA_VERSION") ? atoi(getenv("STANDIN_CUDA_VERSION")) : PTX_CUDA_VERSION; }

template <class T, class V>
Result give(T* slot, V value) {
  *slot = value;
  return SUCCESS;
}

Result give_memory(uint64_t* address, Space space, size_t bytes) {
  if (bytes == 0) return INVALID_VALUE;
  *address = allocate(space, bytes);
  return *address ? sticky : OUT_OF_MEMORY;
}

Result free_memory(Space space, uint64_t address) {
  if (capture_forbids()) return STREAM_CAPTURE_UNSUPPORTED;
  finish_all();
  return release(space, address) ? sticky : INVALID_VALUE;
}

}  // namespace

#define EXPORTED extern "C" __attribute__((visibility("default")))
#define API EXPORTED Result
#define IN_CONTEXT                    \
  std::lock_guard guard(driver_lock); \
  if (!current_context) return INVALID_CONTEXT
#define IN_CONTEXT_OF(handle) \
  IN_CONTEXT;                 \
  if (stream(handle).context != current_context) return INVALID_HANDLE

EXPORTED uint64_t* standin_variable(const char* name) {
  static const std::map<std::string, uint64_t*> by_name{
      {"gpus", &variables.gpus},
      {"has_pools", &variables.has_pools},
      {"pool_reserved", &variables.pool_reserved},
      {"pool_growths", &variables.pool_growths},
      {"instructions", &variables.instructions},
      {"longest_warp", &variables.longest_warp},
  };
  return by_name.at(name);
}

API cuInit(unsigned) { return SUCCESS; }
API cuDriverGetVersion(int* version) { return give(version, cuda_version()); }
API cuGetErrorName(int, const char** name) { return give(name, "STANDIN_ERROR"); }
API cuGetErrorString(int, const char** text) { return give(text, "an error of the stand-in driver"); }

API cuDeviceGetCount(int* count) { return give(count, int(variables.gpus)); }
API cuDeviceGet(int* device, int ordinal) {
  return uint64_t(ordinal) < variables.gpus ? give(device, ordinal) : INVALID_DEVICE;
}
API cuDeviceGetName(char* name, int room, int) {
  snprintf(name, room, "stand-in driver (not a GPU)");
  return SUCCESS;
}
API cuDeviceGetAttribute(int* value, int attribute, int) {
  // An A100's multiprocessors, the two halves of its compute capability, and whether it has memory pools.
  const std::map<int, int> known{{16, 108}, {75, 8}, {76, 0}, {115, int(variables.has_pools)}};
  return known.contains(attribute) ? give(value, known.at(attribute)) : INVALID_VALUE;
}

API cuDevicePrimaryCtxRetain(Context** context, int device) { return give(context, &contexts[device]); }
API cuCtxGetCurrent(Context** context) { return give(context, current_context); }
API cuCtxSetCurrent(Context* context) { return give(&current_context, context); }
API cuCtxSynchronize() {
  IN_CONTEXT;
  return finish_all();
}

API cuModuleLoadData(Module** module, const char* image) {
  IN_CONTEXT;
  if (memcmp(image, "\x50\xed\x55\xba", 4) != 0) return INVALID_IMAGE;
  if (getenv("CUDA_FORCE_PTX_JIT") && cuda_version() < PTX_CUDA_VERSION) return UNSUPPORTED_PTX_VERSION;
  const char* path = getenv("STANDIN_PTX");
  return give(module, new Module{path ? (std::ostringstream() << std::ifstream(path).rdbuf()).str() : ptx_of(image)});
}
API cuModuleGetFunction(Kernel** function, Module* module, const char* name) {
  IN_CONTEXT;
  try {
    if (!module->kernels.contains(name)) module->kernels[name] = parse_kernel(module->ptx, name);
  } catch (const Fault& fault) {
    return report(fault);
  }
  return give(function, &module->kernels.at(name));
}

API cuMemAlloc_v2(uint64_t* address, size_t bytes) {
  IN_CONTEXT;
  return capture_forbids() ? STREAM_CAPTURE_UNSUPPORTED : give_memory(address, Space::DEVICE, bytes);
}
API cuMemFree_v2(uint64_t address) {
  IN_CONTEXT;
  return free_memory(Space::DEVICE, address);
}
API cuMemHostAlloc(uint64_t* address, size_t bytes, unsigned) {
  IN_CONTEXT;
  return capture_forbids() ? STREAM_CAPTURE_UNSUPPORTED : give_memory(address, Space::PINNED, bytes);
}
API cuMemFreeHost(uint64_t address) {
  IN_CONTEXT;
  return free_memory(Space::PINNED, address);
}

API cuMemPoolCreate(void** pool, const void*) { return variables.has_pools ? give(pool, &pool_used) : NOT_SUPPORTED; }
API cuMemPoolSetAttribute(void*, int attribute, const uint64_t* value) {
  std::lock_guard guard(driver_lock);
  constexpr int RELEASE_THRESHOLD = 4;
  return attribute == RELEASE_THRESHOLD ? give(&pool_threshold, *value) : INVALID_VALUE;
}
API cuMemAllocFromPoolAsync(uint64_t* slot, size_t bytes, void*, uint64_t handle) {
  IN_CONTEXT_OF(handle);
  if (!variables.has_pools) return NOT_SUPPORTED;
  if (const Result failure = give_memory(slot, Space::DEVICE, bytes)) return failure;
  const uint64_t address = *slot;
  set_usable(address, false);
  if (stream(handle).capture) {
    owned_by_graphs.insert(address);
  } else if ((pool_used += bytes) > variables.pool_reserved) {
    variables.pool_reserved = pool_used;
    variables.pool_growths++;
  }
  return stream(handle).push([=] { set_usable(address, true); });
}
API cuMemFreeAsync(uint64_t address, uint64_t handle) {
  IN_CONTEXT_OF(handle);
  if (!variables.has_pools) return NOT_SUPPORTED;
  if (stream(handle).capture) {
    if (!owned_by_graphs.contains(address)) return INVALID_VALUE;
    return stream(handle).push([=] { forget_contents(address), set_usable(address, false); });
  }
  return stream(handle).push([=] {
    const size_t bytes = release(Space::DEVICE, address);
    if (!bytes) throw Fault{INVALID_VALUE, "a free of memory that is not allocated"};
    pool_used -= std::min(pool_used, bytes);  // it may come from cuMemAlloc
  });
}

// Pageable memory is read at once, and pinned memory only when the copy's turn comes.
API cuMemcpyHtoDAsync_v2(uint64_t device, const char* host, size_t bytes, uint64_t handle) {
  IN_CONTEXT_OF(handle);
  const bool pinned = is_pinned(host, bytes);
  return stream(handle).push([=, staged = std::string(host, pinned ? 0 : bytes)] {
    memcpy(device_bytes(device, bytes, true), pinned ? host : staged.data(), bytes);
  });
}
API cuMemcpyDtoHAsync_v2(void* host, uint64_t device, size_t bytes, uint64_t handle) {
  IN_CONTEXT_OF(handle);
  stream(handle).push([=] { memcpy(host, device_bytes(device, bytes, false), bytes); });
  return is_pinned(host, bytes) ? sticky : finish(stream(handle));
}
API cuMemsetD8Async(uint64_t device, unsigned char value, size_t bytes, uint64_t handle) {
  IN_CONTEXT_OF(handle);
  return stream(handle).push([=] { memset(device_bytes(device, bytes, true), value, bytes); });
}

API cuStreamCreate(uint64_t* handle, unsigned) {
  IN_CONTEXT;
  static uint64_t next = 16;
  stream(next);
  return give(handle, next++);
}
API cuStreamSynchronize(uint64_t handle) {
  IN_CONTEXT_OF(handle);
  return finish(stream(handle));
}
API cuStreamDestroy_v2(uint64_t handle) {
  IN_CONTEXT_OF(handle);
  stream(handle).run_until(stream(handle).queued);
  return sticky;
}
API cuStreamWaitEvent(uint64_t handle, const Event* event, unsigned) {
  IN_CONTEXT_OF(handle);
  if (stream(handle).capture) return STREAM_CAPTURE_UNSUPPORTED;
  return stream(handle).push([event = *event] { event.wait(); });
}

API cuEventCreate(Event** event, unsigned) {
  IN_CONTEXT;
  return give(event, new Event{current_context});
}
API cuEventDestroy_v2(Event* event) {
  delete event;
  return SUCCESS;
}
API cuEventRecord(Event* event, uint64_t handle) {
  IN_CONTEXT_OF(handle);
  if (event->context != current_context) return INVALID_HANDLE;
  *event = {current_context, &stream(handle), stream(handle).queued + 1};
  return event->stream->push([time = event->time] { *time = Clock::now(); });
}
API cuEventSynchronize(const Event* event) {
  IN_CONTEXT;
  event->wait();
  return after_waiting();
}
API cuEventElapsedTime(float* milliseconds, const Event* start, const Event* end) {
  return give(milliseconds, std::chrono::duration<float, std::milli>(*end->time - *start->time).count());
}

API cuThreadExchangeStreamCaptureMode(int* mode) { return give(mode, std::exchange(capture_mode, *mode)); }
API cuStreamIsCapturing(uint64_t handle, int* status) {
  IN_CONTEXT_OF(handle);
  return give(status, stream(handle).capture != nullptr);
}
API cuStreamBeginCapture_v2(uint64_t handle, int) {
  IN_CONTEXT_OF(handle);
  open_captures++;
  stream(handle).capture = std::make_unique<Graph>();
  return SUCCESS;
}
API cuStreamEndCapture(uint64_t handle, Graph** graph) {
  IN_CONTEXT_OF(handle);
  open_captures--;
  return give(graph, stream(handle).capture.release());
}
API cuGraphInstantiateWithFlags(Graph** ready, Graph* graph, uint64_t) { return give(ready, graph); }
API cuGraphLaunch(const Graph* graph, uint64_t handle) {
  IN_CONTEXT_OF(handle);
  for (const Work& work : *graph) stream(handle).push(work);
  return sticky;
}

API cuLaunchKernel(Kernel* kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned shared_bytes, uint64_t handle, char** parameters,
                   void**) {
  IN_CONTEXT_OF(handle);
  const bool legal = grid_x > 0 && grid_x < 1u << 31 && block_x > 0 && block_x <= kernel->max_threads;
  const bool simulated =
      grid_y == 1 && grid_z == 1 && block_x % WARP == 0 && block_y == 1 && block_z == 1 && !shared_bytes;
  if (!legal || !simulated) return INVALID_VALUE;
  return stream(handle).push([=, arguments = std::string(parameters[0], kernel->argument_bytes)] {
    run_grid(*kernel, grid_x, block_x, arguments);
  });
}

}  // namespace standin
