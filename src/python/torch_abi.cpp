#include "python/torch_abi.hpp"

#include <dlfcn.h>

#include "base/error.hpp"
#include "device/shared_library.hpp"

namespace ingot::python {
namespace {

constexpr const char* kOwner = "libtorch, which must be 2.10 or later,";
// Later releases keep to the conventions of the one that a kernel names.
constexpr std::uint64_t kVersion = std::uint64_t{2} << 56U | std::uint64_t{10} << 48U;

} // namespace

const TorchAbi& TorchAbi::get() {
  static const TorchAbi abi;
  return abi;
}

TorchAbi::TorchAbi() : library_(dlopen("libtorch.so", RTLD_LAZY | RTLD_NOLOAD)) {
  if (library_ == nullptr) {
    fail(Fault::device, "expected PyTorch to have loaded libtorch.so");
  }
#define INGOT_RESOLVE(name, symbol, parameters) device::resolve(library_, kOwner, #symbol, name);
  INGOT_OP_FUNCTIONS(INGOT_RESOLVE)
#undef INGOT_RESOLVE
  current_stream_ = reinterpret_cast<decltype(current_stream_)>(dlsym(library_, "aoti_torch_get_current_cuda_stream"));
}

std::int32_t TorchAbi::constant(const std::string& name) const {
  std::int32_t (*function)() = nullptr;
  device::resolve(library_, "libtorch", ("aoti_torch_" + name).c_str(), function);
  return function();
}

void* TorchAbi::current_stream(std::int32_t device) const {
  if (current_stream_ == nullptr) {
    fail(Fault::device, "expected a PyTorch that was built for GPUs");
  }
  void* stream = nullptr;
  check_torch(current_stream_(device, &stream), "give the current stream");
  return stream;
}

void TorchAbi::serve(const std::string& space, const std::string& op, BoxedKernel kernel) const {
  // Deleting the library would take the kernel out of the dispatcher.
  void* library = nullptr;
  check_torch(library_open(space.c_str(), "CompositeExplicitAutograd", "ingot", 0, &library), "open a library");
  check_torch(library_serve(library, op.c_str(), kernel, kVersion), "register a kernel");
}

void check_torch(std::int32_t status, const char* what) {
  if (status != 0) {
    fail(Fault::device, "libtorch could not ", what, "; it wrote why to standard error");
  }
}

} // namespace ingot::python
