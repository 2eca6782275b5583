// Devices, contexts, streams and events.

#include "fake_cuda/machine.hpp"

#include <bit>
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
  return needs_context && contexts().empty() ? kInvalidContext : body();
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
    pending.push_back(std::move(work));
    ++machine().control.queued;
  }
}

Stream& Machine::stream(void* handle) {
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
FAKE_API cuDeviceTotalMem_v2(std::size_t* bytes, int /*device*/) { return give(bytes, 1U << 30U); }

FAKE_API cuDeviceGetName(char* name, int size, int /*device*/) {
  std::strncpy(name, "Fake H100", static_cast<std::size_t>(size));
  return 0;
}

FAKE_API cuDeviceGetAttribute(int* value, int which, int /*device*/) {
  const std::map<int, int> values{{cuda::kDeviceMaxThreadsPerBlock, 1024},
                                  {cuda::kDeviceMultiprocessorCount, 132},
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

FAKE_API cuCtxSynchronize() {
  return enter(__func__, [] { return machine().drain_all(), 0; });
}

FAKE_API cuThreadExchangeStreamCaptureMode(int* mode) {
  thread_local int current = 0;
  std::swap(current, *mode);
  return 0;
}

FAKE_API cuStreamCreate(void** stream, unsigned /*flags*/) {
  return enter(__func__, [&] {
    ++machine().control.handles;
    return give(stream, &machine().streams.emplace_back(Stream{.id = machine().streams.size()}));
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

FAKE_API cuStreamGetCaptureInfo_v3(void* stream, int* status, std::uint64_t* id, void** /*graph*/, void* /*nodes*/,
                                   void* /*edges*/, std::size_t* /*count*/) {
  return enter(__func__, [&] {
    const Stream& found = machine().stream(stream);
    *id = (found.id << 32U) + found.captures;
    return give(status, found.capture ? 1 : 0);
  });
}

FAKE_API cuStreamBeginCapture_v2(void* stream, int /*mode*/) {
  return enter(__func__, [&] {
    machine().stream(stream).capture = std::make_unique<Graph>();
    ++machine().stream(stream).captures;
    return 0;
  });
}

FAKE_API cuStreamEndCapture(void* stream, void** graph) {
  return enter(__func__, [&] { return create(graph, *std::exchange(machine().stream(stream).capture, nullptr)); });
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
    return give(static_cast<Event*>(event), Event{&found, found.done + found.pending.size()});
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
    machine().stream(stream).enqueue([found = *static_cast<Event*>(event)] { found.wait(); });
    return 0;
  });
}

} // namespace ingot::fake
