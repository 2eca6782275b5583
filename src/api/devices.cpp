#include "api/boundary.hpp"
#include "device/registry.hpp"
#include "run/tensor.hpp"

using namespace ingot;
using namespace ingot::api;

namespace {

device::Id id_of(ingot_device given) {
  if (given.type == INGOT_DEVICE_CPU) {
    return {};
  }
  if (given.type != INGOT_DEVICE_CUDA && given.type != INGOT_DEVICE_ROCM) {
    fail(Fault::argument, "expected the CPU, a CUDA device or a ROCm device, got device type ", given.type);
  }
  return {static_cast<device::Kind>(given.type), given.index};
}

template <class Body> ingot_status on_device(const char* operation, ingot_device given, Body body) {
  return guarded(operation, [&] {
    device::Device& device = device::open(id_of(given));
    const device::Scope scope(device);
    body(device);
  });
}

std::int64_t byte_count(std::size_t bytes) {
  return static_cast<std::int64_t>(std::min<std::size_t>(bytes, INT64_MAX));
}

device::CopyRange range_of(void* to, const void* from, std::size_t bytes) {
  return {required(static_cast<std::byte*>(to), bytes, "to").data(),
          required(static_cast<const std::byte*>(from), bytes, "from").data(), byte_count(bytes)};
}

} // namespace

size_t ingot_gpu_count() {
  std::size_t count = 0;
  guarded("gpu_count", [&] { count = device::gpus().size(); });
  return count;
}

ingot_status ingot_gpu_get(size_t index, ingot_device* device) {
  return guarded("gpu_get", [&] {
    if (index >= device::gpus().size()) {
      fail(Fault::argument, "expected an index below ", device::gpus().size(), ", got ", index);
    }
    required(device, "device") = run::to_api(device::gpus()[index].id);
  });
}

ingot_status ingot_device_parse(const char* name, ingot_device* device) {
  return guarded(nullptr, [&] { required(device, "device") = run::to_api(device::parse_id(&required(name, "name"))); });
}

ingot_status ingot_device_describe(ingot_device device, ingot_device_info* info) {
  return guarded("device_describe", [&] {
    const device::Info& found = device::describe(id_of(device));
    write_info(info, {.device = run::to_api(found.id),
                      .name = found.name.c_str(),
                      .target = found.target.c_str(),
                      .product = found.product.c_str(),
                      .processors = static_cast<std::uint64_t>(found.processors),
                      .shared_memory = static_cast<std::uint64_t>(found.shared_memory),
                      .total_memory = static_cast<std::uint64_t>(found.total_memory)});
  });
}

ingot_status ingot_memory_allocate(ingot_device device, size_t bytes, void** data) {
  return on_device("memory_allocate", device, [&](device::Device& opened) {
    void*& result = required(data, "data");
    result = nullptr;
    result = opened.allocate(byte_count(bytes));
  });
}

void ingot_memory_free(ingot_device device, void* data) {
  if (data != nullptr) {
    on_device("memory_free", device, [&](device::Device& opened) { opened.release(static_cast<std::byte*>(data)); });
  }
}

ingot_status ingot_memory_copy(ingot_device device, void* to, const void* from, size_t bytes, ingot_stream stream) {
  return on_device("memory_copy", device, [&](device::Device& opened) {
    opened.copy(range_of(to, from, bytes), stream);
    opened.synchronize(stream);
  });
}

ingot_status ingot_memory_copy_async(ingot_device device, void* to, const void* from, size_t bytes,
                                     ingot_stream stream) {
  return on_device("memory_copy_async", device,
                   [&](device::Device& opened) { opened.copy(range_of(to, from, bytes), stream); });
}

ingot_status ingot_pinned_allocate(ingot_device device, size_t bytes, void** data) {
  return on_device("pinned_allocate", device, [&](device::Device& opened) {
    void*& result = required(data, "data");
    result = nullptr;
    result = opened.allocate_pinned(byte_count(bytes));
  });
}

void ingot_pinned_free(ingot_device device, void* data) {
  if (data != nullptr) {
    on_device("pinned_free", device,
              [&](device::Device& opened) { opened.release_pinned(static_cast<std::byte*>(data)); });
  }
}

ingot_status ingot_stream_create(ingot_device device, ingot_stream* stream) {
  return on_device("stream_create", device, [&](device::Device& opened) {
    ingot_stream& result = required(stream, "stream");
    result = opened.create_stream();
  });
}

void ingot_stream_destroy(ingot_device device, ingot_stream stream) {
  if (stream != nullptr) {
    on_device("stream_destroy", device, [&](device::Device& opened) { opened.destroy_stream(stream); });
  }
}

ingot_status ingot_stream_synchronize(ingot_device device, ingot_stream stream) {
  return on_device("stream_synchronize", device, [&](device::Device& opened) { opened.synchronize(stream); });
}
