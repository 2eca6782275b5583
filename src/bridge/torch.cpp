#include "bridge/torch.hpp"

#include <dlfcn.h>

#include <map>
#include <mutex>

#include "base/error.hpp"
#include "base/fork.hpp"
#include "device/shared_library.hpp"

namespace ingot::bridge {
namespace {

constexpr const char* kOwner = "libtorch, which must be 2.10 or later,";

void* open_library(const char* what, const char* path, int flags) {
  void* library = dlopen(path, flags);
  if (library == nullptr) {
    fail(Fault::device, "cannot open ", what, ": ", dlerror());
  }
  return library;
}

template <class Signature> void find(void* library, const char* symbol, Signature*& function) {
  function = reinterpret_cast<Signature*>(dlsym(library, symbol));
}

} // namespace

const Torch& Torch::open(const char* path) {
  // Global, for extensions that leave its symbols undefined.
  void* library = open_library("libtorch", path, RTLD_LAZY | RTLD_GLOBAL);
  // One for each handle, since libtorch.so reaches CUDA's functions and libtorch_cpu.so does not.
  const Torch torch(library);
  const std::scoped_lock lock(process_mutex);
  static auto& opened = *new std::map<void*, Torch>;
  return opened.try_emplace(library, torch).first->second;
}

void Torch::open_extension(const char* path) { open_library("an extension", path, RTLD_NOW); }

Torch::Torch(void* library) : library_(library) {
#define INGOT_RESOLVE(name, symbol, parameters) device::resolve(library, kOwner, #symbol, name);
  INGOT_TORCH_FUNCTIONS(INGOT_RESOLVE)
#undef INGOT_RESOLVE
  std::uint64_t (*version)() = nullptr;
  device::resolve(library, kOwner, "aoti_torch_abi_version", version);
  version_ = version() & abi_version(0xff, 0xff);
  for (std::size_t i = 0; i < kDTypes.size(); ++i) {
    dtypes_[i] = constant("dtype", kDTypes[i].name);
  }
  cpu_ = constant("device_type", "cpu");
  cuda_ = constant("device_type", "cuda");
  find(library, "aoti_torch_create_cuda_stream_guard", guard_new_);
  find(library, "aoti_torch_delete_cuda_stream_guard", guard_delete_);
}

std::int32_t Torch::constant(std::string_view kind, std::string_view name) const {
  std::int32_t (*function)() = nullptr;
  find(library_, concat("aoti_torch_", kind, '_', name).c_str(), function);
  // That one is no dtype, but a function of one.
  if (function == nullptr || name == "element_size") {
    fail(Fault::device, "PyTorch's stable ABI has no ", kind, " '", name, "'");
  }
  return function();
}

// The stable ABI shows no schema, so this calls three members of the dispatcher's C++ classes.
std::string Torch::schema_of(const std::string& name, const std::string& overload) const {
  // A c10::OperatorHandle. It has a destructor, and so is returned in memory, as a struct of this size is.
  struct OperatorHandle {
    const void* entry;
    std::array<void*, 7> rest;
  };
  void* (*dispatcher)() = nullptr;
  OperatorHandle (*find_op)(void*, const char*, const char*) = nullptr;
  std::string (*describe)(const void*) = nullptr;
  device::resolve(library_, kOwner, "_ZN3c1010Dispatcher13realSingletonEv", dispatcher);
  device::resolve(library_, kOwner, "_ZN3c1010Dispatcher17findSchemaOrThrowEPKcS2_", find_op);
  device::resolve(library_, kOwner, "_ZNK3c104impl13OperatorEntry9dumpStateB5cxx11Ev", describe);
  std::string text;
  try {
    text = describe(find_op(dispatcher(), name.c_str(), overload.c_str()).entry);
  } catch (const std::exception&) {
    fail(Fault::device, "libtorch has no such op; name the extension that registers it");
  }
  constexpr std::string_view kLabel = "\nschema: ";
  const std::size_t start = text.find(kLabel) + kLabel.size();
  return text.substr(start, text.find('\n', start) - start);
}

void Torch::need_cuda() const {
  if (guard_new_ == nullptr || guard_delete_ == nullptr) {
    fail(Fault::device, "the model is on a GPU: expected libtorch.so of a CUDA build, got a library without CUDA");
  }
}

Handle Torch::use_stream(void* stream, std::int32_t device) const {
  void* guard = nullptr;
  check(guard_new_(stream, device, &guard), "take the call's stream");
  Handle owner(guard, guard_delete_);
  // PyTorch starts its GPU allocator at the first tensor that it makes, and an op may need it before making one.
  static std::once_flag started;
  std::call_once(started, [&] {
    const std::array<std::int64_t, 2> size_and_stride{0, 1};
    void* empty = nullptr;
    check(tensor_view(nullptr, 1, &size_and_stride[0], &size_and_stride[1], 0, dtype(DType::uint8), cuda_, device,
                      &empty),
          "start on the GPU");
    tensor_delete(empty);
  });
  return owner;
}

void check(std::int32_t status, std::string_view what) {
  if (status != 0) {
    fail(Fault::device, "libtorch could not ", what, "; it wrote why to standard error");
  }
}

} // namespace ingot::bridge
