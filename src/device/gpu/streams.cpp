// A GPU's streams, and how the runtime keeps out of the way of captures.

#include "device/gpu/gpu_device.hpp"

namespace ingot::device {

Stream GpuDevice::create_stream() {
  Stream stream = nullptr;
  driver_.check(driver_.stream_create(&stream, cuda::kStreamNonBlocking), "create a stream");
  return stream;
}

void GpuDevice::destroy_stream(Stream stream) noexcept { driver_.stream_destroy(stream); }

Queue GpuDevice::inspect(Stream stream) {
  Queue queue{stream, 0, 0};
  if (stream == nullptr || to_word(stream) == cuda::kStreamLegacy) {
    return queue;
  }
  int status = cuda::kCaptureStatusNone;
  std::uint64_t id = 0;
  driver_.check(driver_.capture_info(stream, &status, &id, nullptr, nullptr, nullptr, nullptr), "query the stream");
  if (status != cuda::kCaptureStatusNone) {
    queue.capture = id + 1;
    queue.id = to_word(stream);
  } else {
    driver_.check(driver_.stream_id(stream, &id), "query the stream");
    queue.id = id + 1;
  }
  return queue;
}

Queue GpuDevice::background() {
  const std::scoped_lock lock(mutex_);
  if (background_ == nullptr) {
    background_ = create_stream();
  }
  Queue queue = inspect(background_);
  queue.waits = true;
  return queue;
}

std::weak_ptr<void> GpuDevice::watch_capture(Stream stream) {
  using Token = std::shared_ptr<void>;
  constexpr const char* kWhat = "follow the graph that is being captured";
  int status = cuda::kCaptureStatusNone;
  cuda::Handle graph = nullptr;
  driver_.check(driver_.capture_info(stream, &status, nullptr, &graph, nullptr, nullptr, nullptr), kWhat);
  auto token = std::make_unique<Token>(std::make_shared<char>());
  std::weak_ptr<void> watch = *token;
  const auto destroy = [](void* owned) { delete static_cast<Token*>(owned); };
  cuda::Handle object = nullptr;
  driver_.check(driver_.object_create(&object, token.get(), destroy, 1, cuda::kObjectNoDestructorSync), kWhat);
  std::ignore = token.release();
  const cuda::Result result = driver_.object_retain(graph, object, 1, 0);
  driver_.object_release(object, 1);
  driver_.check(result, kWhat);
  return watch;
}

void GpuDevice::synchronize(Stream stream) { driver_.check(driver_.stream_synchronize(stream), "wait for the stream"); }

// Freeing waits for every stream. Synchronising the context does too, but ruins each capture that is under way.
void GpuDevice::drain() { driver_.check(driver_.release(allocate(1)), "wait for the GPU"); }

} // namespace ingot::device
