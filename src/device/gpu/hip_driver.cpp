#include "device/gpu/hip_driver.hpp"

#include <algorithm>
#include <cstring>

#include "device/shared_library.hpp"

namespace ingot::device {
namespace {

hip::Api own;

void* open_library() {
  // A copy that the process already has, such as PyTorch's, comes first: its streams mean nothing to another.
  for (const int flags : {RTLD_NOLOAD, 0}) {
    for (const char* name : {"libamdhip64.so.7", "libamdhip64.so", "/opt/rocm/lib/libamdhip64.so"}) {
      if (void* library = dlopen(name, RTLD_NOW | RTLD_LOCAL | flags)) {
        return library;
      }
    }
  }
  fail(Fault::device, "no AMD runtime was found (libamdhip64.so.7)");
}

// HIP has a current device where CUDA has a stack of contexts. A context here is its device's index plus one.

cuda::Handle context_of(int index) { return to_address(static_cast<std::uint64_t>(index) + 1); }

std::vector<int>& outer_devices() {
  thread_local std::vector<int> stack;
  return stack;
}

void emulate_contexts(Driver& driver) {
  driver.context_retain = [](void** context, int index) {
    *context = context_of(index);
    return cuda::kSuccess;
  };
  driver.context_current = [](void** context) {
    int index = 0;
    const cuda::Result result = own.get_device(&index);
    *context = context_of(index);
    return result;
  };
  driver.context_push = [](void* context) {
    int outer = 0;
    own.get_device(&outer);
    const cuda::Result result = own.set_device(static_cast<int>(to_word(context) - 1));
    if (result == cuda::kSuccess) {
      outer_devices().push_back(outer);
    }
    return result;
  };
  driver.context_pop = [](void** /*context*/) {
    const int outer = outer_devices().back();
    outer_devices().pop_back();
    return own.set_device(outer);
  };
}

// HIP keeps a thread's last failure, and PyTorch would report one of ours as that of its next kernel.
void clear_errors(Driver& driver) {
  driver.error_name = [](int result, const char** name) {
    own.take_error();
    return own.error_name(result, name);
  };
  driver.event_query = [](void* event) {
    const cuda::Result result = own.event_query(event);
    if (result == cuda::kErrorNotReady) {
      own.take_error();
    }
    return result;
  };
  driver.capture_info = [](void* stream, int* status, std::uint64_t* id, void** graph, void*, void*, std::size_t*) {
    const cuda::Result result = own.capture_info(stream, status, id, graph, nullptr, nullptr);
    if (result != cuda::kSuccess) {
      own.take_error();
    }
    return result;
  };
}

cuda::Result launch(const cuda::LaunchConfig* config, void* function, void** parameters, void** extra) {
  const auto [x, y, z] = config->grid;
  const auto [width, height, depth] = config->block;
  const std::span attributes(config->attributes, config->attribute_count);
  if (std::ranges::count(attributes, cuda::kLaunchCooperative, &cuda::LaunchAttribute::id) != 0) {
    return own.launch_cooperative(function, x, y, z, width, height, depth, config->shared, config->stream, parameters);
  }
  return own.launch(function, x, y, z, width, height, depth, config->shared, config->stream, parameters, extra);
}

std::string text_of(const std::array<char, 256>& field) { return {field.data(), strnlen(field.data(), field.size())}; }

} // namespace

const hip::Api& hip::api() { return own; }

Driver open_hip_driver() {
  void* library = open_library();
  constexpr const char* kOwner = "the AMD runtime, which must be HIP 7.1 or later,";
  Driver driver;
#define INGOT_RESOLVE(name, symbol) resolve(library, kOwner, #symbol, driver.name);
  INGOT_HIP_SAME_FUNCTIONS(INGOT_RESOLVE)
#undef INGOT_RESOLVE
#define INGOT_RESOLVE(name, symbol, parameters) resolve(library, kOwner, #symbol, own.name);
  INGOT_HIP_OWN_FUNCTIONS(INGOT_RESOLVE)
#undef INGOT_RESOLVE
  emulate_contexts(driver);
  clear_errors(driver);
  driver.launch = launch;
  driver.copy = [](void* to, const void* from, std::size_t bytes, void* stream) {
    return own.copy(to, from, bytes, hip::kCopyDefault, stream);
  };
  // A kernel may use all of the shared memory without asking.
  driver.function_set = [](void* /*function*/, int /*attribute*/, int /*value*/) { return cuda::kSuccess; };
  driver.check(driver.init(0), "start the AMD runtime");
  return driver;
}

std::vector<Info> list_hip_gpus(const Driver& driver) {
  int count = 0;
  driver.check(driver.device_count(&count), "count the GPUs");
  std::vector<Info> infos;
  for (int index = 0; index < count; ++index) {
    hip::Properties found{};
    driver.check(own.properties(&found, index), "query a GPU");
    const std::string architecture = text_of(found.architecture);
    infos.push_back({.id = {Kind::hip, index},
                     .name = concat("hip:", index),
                     .target = architecture.substr(0, architecture.find(':')),
                     .product = text_of(found.name),
                     .processors = found.processors,
                     .wave_size = found.wave_size,
                     .max_threads = found.max_threads,
                     .shared_memory = static_cast<std::int64_t>(found.shared_memory),
                     .total_memory = static_cast<std::int64_t>(found.total_memory)});
  }
  return infos;
}

} // namespace ingot::device
