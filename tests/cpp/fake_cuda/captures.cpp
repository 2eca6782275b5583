// Stream capture, what ruins it, and the objects that a graph keeps alive.

#include <algorithm>
#include <utility>

#include "fake_cuda/machine.hpp"

namespace ingot::fake {
namespace {

constexpr int kCaptureModeGlobal = 0;
constexpr int kCaptureInvalidated = 901;

thread_local int thread_mode = kCaptureModeGlobal;

template <class Which> bool ruin(Which which) {
  bool any = false;
  for (Stream& stream : machine().streams) {
    if (stream.capture && which(stream)) {
      any = stream.ruined = true;
    }
  }
  return any;
}

} // namespace

int use_default_stream() {
  return ruin([](const Stream& stream) { return stream.blocking; }) ? kCaptureImplicit : 0;
}

int make_unsafe_call() {
  const auto strict = [](const Stream& stream) { return stream.mode == kCaptureModeGlobal; };
  return thread_mode != cuda::kCaptureModeRelaxed && ruin(strict) ? kCaptureUnsupported : 0;
}

// No mode of the thread or of the capture allows this.
FAKE_API cuCtxSynchronize() {
  return enter(__func__, [] {
    return ruin([](const Stream& /*stream*/) { return true; }) ? kCaptureUnsupported : (machine().drain_all(), 0);
  });
}

FAKE_API cuThreadExchangeStreamCaptureMode(int* mode) { return std::swap(thread_mode, *mode), 0; }

FAKE_API cuStreamGetCaptureInfo_v3(void* stream, int* status, std::uint64_t* id, void** graph, void* /*nodes*/,
                                   void* /*edges*/, std::size_t* /*count*/) {
  return enter(__func__, [&] {
    // Asking is the one use of the default stream that ruins nothing.
    if (stream == nullptr) {
      *status = cuda::kCaptureStatusNone;
      const auto blocks = [](const Stream& other) { return other.capture && other.blocking; };
      return std::ranges::any_of(machine().streams, blocks) ? kCaptureImplicit : 0;
    }
    const Stream& found = machine().stream(stream);
    if (id != nullptr) {
      *id = (found.id << 32U) + found.captures;
    }
    if (graph != nullptr) {
      *graph = found.capture.get();
    }
    return *status = found.capture ? 1 : 0, 0;
  });
}

FAKE_API cuStreamBeginCapture_v2(void* stream, int mode) {
  return enter(__func__, [&] {
    Stream& found = machine().stream(stream);
    found.capture = std::make_shared<Graph>();
    found.mode = mode;
    return ++found.captures, 0;
  });
}

FAKE_API cuStreamEndCapture(void* stream, void** graph) {
  return enter(__func__, [&] {
    Stream& found = machine().stream(stream);
    const std::shared_ptr<Graph> made = found.capture;
    for (Stream& joined : machine().streams) {
      joined.capture = joined.capture == made ? nullptr : joined.capture;
    }
    return std::exchange(found.ruined, false) ? kCaptureInvalidated : create(graph, *made);
  });
}

FAKE_API cuUserObjectCreate(void** object, void* user, void (*end)(void*), unsigned /*count*/, unsigned /*flags*/) {
  return enter(__func__, [&] { return create(object, std::shared_ptr<void>(user, end)); });
}

FAKE_API cuUserObjectRelease(void* object, unsigned /*count*/) {
  return enter(__func__, [&] { return destroy<std::shared_ptr<void>>(object); });
}

FAKE_API cuGraphRetainUserObject(void* graph, void* object, unsigned /*count*/, unsigned /*flags*/) {
  return enter(__func__, [&] {
    return static_cast<Graph*>(graph)->objects.push_back(*static_cast<std::shared_ptr<void>*>(object)), 0;
  });
}

} // namespace ingot::fake
