// Devices, contexts, streams and events.

#include "fake_cuda/machine.hpp"

#include <bit>
#include <cstdlib>
#include <cstring>
#include <utility>

namespace ingot::fake {

Machine& machine() {
  static auto* const instance = new Machine;
  return *instance;
}

std::vector<void*>& contexts() {
  thread_local std::vector<void*> stack;
  return stack;
}

int enter(const char* name, const std::function<int()>& body, bool needs_context) {
  if (machine().control.before) {
    machine().control.before(name);
  }
  const std::scoped_lock lock(machine().mutex);
  Control& control = machine().control;
  if (control.calls.size() > 10000) {
    control.calls.clear();
  }
  control.calls.emplace_back(name);
  if (control.failing == name) {
    control.failing.clear();
    return control.failure;
  }
  if (needs_context && contexts().empty()) {
    return kInvalidContext;
  }
  static const std::set<std::string_view> unsafe{"cuMemAlloc_v2", "cuMemFree_v2", "cuStreamSynchronize",
                                                 "cuEventSynchronize", "cuEventQuery"};
  const int refusal = unsafe.contains(name) ? make_unsafe_call() : 0;
  return refusal != 0 ? refusal : body();
}

bool has_virtual_memory() {
  return std::getenv("INGOT_FAKE_NO_VIRTUAL_MEMORY") == nullptr; // NOLINT(concurrency-mt-unsafe)
}

void Stream::drain(std::uint64_t count) {
  while (done < count && !pending.empty()) {
    const Work work = std::move(pending.front());
    pending.pop_front();
    work();
    ++done;
    --machine().control.queued;
  }
}

void Stream::enqueue(Work work) {
  if (capture) {
    capture->push_back({std::move(work)});
    if (capture->size() > 1) {
      capture->back().parents = {capture->size() - 2};
    }
  } else {
    last_ordinary = done + pending.size();
    pending.push_back(std::move(work));
    ++machine().control.queued;
  }
}

void Stream::enqueue_beside(Work work) {
  if (capture || pending.empty() || last_ordinary < done) {
    enqueue(std::move(work));
    return;
  }
  Work& overtaken = pending[last_ordinary - done];
  overtaken = [work = std::move(work), overtaken] { work(), overtaken(); };
  pending.emplace_back([] {});
  ++machine().control.queued;
}

Stream& Machine::stream(void* handle) {
  if (handle == nullptr) {
    use_default_stream();
  }
  return handle != nullptr ? *static_cast<Stream*>(handle) : streams[std::bit_cast<std::size_t>(contexts().back()) - 1];
}

void Machine::drain_all() {
  for (auto stream = streams.rbegin(); stream != streams.rend(); ++stream) {
    stream->drain();
  }
}

namespace {

struct Event {
  Stream* stream = nullptr;
  std::uint64_t count = 0;
  bool captured = false;

  void wait() const {
    if (stream != nullptr) {
      stream->drain(count);
    }
  }
};

template <class Type, class Value> int give(Type* to, Value value) {
  *to = value;
  return 0;
}

} // namespace

extern "C" __attribute__((visibility("default"))) Control* ingot_fake_control() { return &machine().control; }

FAKE_API cuInit(unsigned /*flags*/) { return 0; }
FAKE_API cuGetErrorName(int /*result*/, const char** name) { return give(name, "FAKE_ERROR"); }
FAKE_API cuGetErrorString(int result, const char** text) {
  return give(text, result == 2 ? "out of memory" : "refused");
}
FAKE_API cuDeviceGetCount(int* count) { return give(count, 2); }
FAKE_API cuDeviceGet(int* device, int index) { return give(device, index); }
FAKE_API cuDeviceTotalMem_v2(std::size_t* bytes, int /*device*/) { return give(bytes, kCardBytes); }
FAKE_API cuDriverGetVersion(int* version) { return give(version, 12080); }

FAKE_API cuDeviceGetName(char* name, int size, int /*device*/) {
  std::strncpy(name, "Fake H100", static_cast<std::size_t>(size));
  return 0;
}

FAKE_API cuDeviceGetAttribute(int* value, int which, int /*device*/) {
  const std::map<int, int> values{{cuda::kDeviceMaxThreadsPerBlock, 1024},
                                  {cuda::kDeviceMultiprocessorCount, kProcessors},
                                  {cuda::kDeviceVirtualMemory, has_virtual_memory() ? 1 : 0},
                                  {cuda::kDeviceHostPageTables, 0},
                                  {cuda::kDeviceComputeCapabilityMajor, 9},
                                  {cuda::kDeviceComputeCapabilityMinor, 0},
                                  {cuda::kDeviceMaxSharedMemoryOptIn, 232448}};
  return give(value, values.at(which));
}

FAKE_API cuDevicePrimaryCtxRetain(void** context, int device) {
  return give(context, std::bit_cast<void*>(std::int64_t{device} + 1));
}

FAKE_API cuCtxGetCurrent(void** context) { return give(context, contexts().empty() ? nullptr : contexts().back()); }

FAKE_API cuCtxPushCurrent_v2(void* context) {
  contexts().push_back(context);
  return 0;
}

FAKE_API cuCtxPopCurrent_v2(void** context) {
  *context = contexts().back();
  contexts().pop_back();
  return 0;
}

FAKE_API cuStreamCreate(void** stream, unsigned flags) {
  return enter(__func__, [&] {
    ++machine().control.handles;
    return give(stream, &machine().streams.emplace_back(
                            Stream{.id = machine().streams.size(), .blocking = flags != cuda::kStreamNonBlocking}));
  });
}

FAKE_API cuStreamDestroy_v2(void* /*stream*/) {
  return enter(__func__, [] { return --machine().control.handles, 0; });
}

FAKE_API cuStreamSynchronize(void* stream) {
  return enter(__func__, [&] {
    machine().stream(stream).drain();
    return machine().stream(stream).capture ? kInvalidValue : 0;
  });
}

FAKE_API cuStreamGetId(void* stream, std::uint64_t* id) {
  return enter(__func__, [&] { return give(id, machine().stream(stream).id); });
}

FAKE_API cuEventCreate(void** event, unsigned /*flags*/) {
  return enter(__func__, [&] { return create(event, Event{}); });
}

FAKE_API cuEventDestroy_v2(void* event) {
  return enter(__func__, [&] { return destroy<Event>(event); });
}

FAKE_API cuEventRecord(void* event, void* stream) {
  return enter(__func__, [&] {
    Stream& found = machine().stream(stream);
    return give(static_cast<Event*>(event), Event{&found, found.done + found.pending.size(), found.capture != nullptr});
  });
}

FAKE_API cuEventQuery(void* event) {
  return enter(__func__, [&] {
    const Event& found = *static_cast<Event*>(event);
    return found.stream == nullptr || found.stream->done >= found.count ? 0 : cuda::kErrorNotReady;
  });
}

FAKE_API cuEventSynchronize(void* event) {
  return enter(__func__, [&] { return static_cast<Event*>(event)->wait(), 0; });
}

// Each piece of work takes a microsecond.
FAKE_API cuEventElapsedTime(float* milliseconds, void* start, void* end) {
  return enter(__func__, [&] {
    const Event& first = *static_cast<Event*>(start);
    const Event& last = *static_cast<Event*>(end);
    if (first.stream == nullptr || first.stream != last.stream || last.stream->done < last.count) {
      return kInvalidValue;
    }
    return give(milliseconds, static_cast<float>(last.count - first.count) / 1000);
  });
}

FAKE_API cuLaunchHostFunc(void* stream, void (*function)(void*), void* user) {
  return enter(__func__, [&] { return machine().stream(stream).enqueue([=] { function(user); }), 0; });
}

FAKE_API cuStreamWaitEvent(void* stream, void* event, unsigned /*flags*/) {
  return enter(__func__, [&] {
    const Event& found = *static_cast<Event*>(event);
    Stream& waiting = machine().stream(stream);
    if (found.captured) {
      waiting.capture = found.stream->capture; // Its nodes keep the order in which they came.
    } else {
      waiting.enqueue([found] { found.wait(); });
    }
    return 0;
  });
}

} // namespace ingot::fake
