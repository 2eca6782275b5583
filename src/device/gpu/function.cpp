#include "device/gpu/function.hpp"

#include <algorithm>
#include <string>

#include "base/error.hpp"

namespace ingot::device {
namespace {

constexpr std::uint32_t kPortableCluster = 8;
constexpr unsigned kBuiltinThreads = 256;
// Lighter blocks gain nothing from being spread, and would keep the next kernel from starting beside them.
constexpr std::uint32_t kLeastSpreadShared = 24 << 10;

std::size_t size_of(ParamType type) {
  constexpr std::array<std::size_t, 14> kSizes{8, 1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8, sizeof(EncodedTensorMap)};
  return kSizes[static_cast<std::size_t>(type)];
}

struct Scratch {
  std::vector<void*> pointers;
  std::array<std::uint64_t, Builtins::kParameterWords> words{};
};

Scratch& scratch() {
  thread_local Scratch storage;
  return storage;
}

/// Such as "12.8".
std::string print_version(std::int64_t version) { return concat(version / 1000, ".", version % 1000 / 10); }

/// What the plan says that the kernel relies on. The driver would refuse such code with no reason, or run it wrongly.
void check_needs(const Kernel& kernel, std::span<const std::byte> binary, const Info& info) {
  const bool ptx = binary.empty() || binary[0] != std::byte{0x7f}; // With that byte an ELF file starts.
  if (const std::int64_t needed = ptx ? kernel.ptx_cuda : kernel.cuda; needed > info.driver_version) {
    fail(Fault::device, "kernel '", kernel.name, "' needs a driver for CUDA ", print_version(needed),
         ptx ? " or later to compile its PTX" : " or later", ", but this one is for CUDA ",
         print_version(info.driver_version), ": update the NVIDIA driver");
  }
  if (kernel.sm_count > info.processors || (kernel.sm_exact && kernel.sm_count != info.processors)) {
    fail(Fault::device, "kernel '", kernel.name, "' needs ", kernel.sm_exact ? "exactly " : "at least ",
         kernel.sm_count, " SMs, but ", info.name, " (", info.product, ") has ", info.processors,
         ": export the model on such a card");
  }
}

} // namespace

GpuFunction::GpuFunction(GpuDevice& device, const Kernel& kernel, std::span<const std::byte> binary,
                         std::int64_t max_blocks)
    : Function(kernel, max_blocks), module_(device, device.driver().module_unload) {
  const Driver& driver = device.driver();
  check_needs(kernel, binary, device.info());
  // The copy aligns a cubin, and ends PTX with a zero.
  std::vector<std::byte> image(binary.size() + 1);
  std::ranges::copy(binary, image.begin());
  driver.check(driver.module_load(module_.out(), image.data()), "load kernel", kernel.name);
  driver.check(driver.module_function(&handle_, module_.get(), kernel.name.c_str()), "find kernel", kernel.name);
  if (driver.function_parameter != nullptr) {
    check_parameters(driver);
  }
  configure(device);
}

// The driver can't say how many parameters there are, except by failing for one more, which compute-sanitizer reports.
void GpuFunction::check_parameters(const Driver& driver) {
  for (std::size_t i = 0; i < kernel().params.size(); ++i) {
    auto& [offset, bytes] = places_.emplace_back();
    const bool present = driver.function_parameter(handle_, i, &offset, &bytes) == cuda::kSuccess;
    check_parameter(kernel(), i, present ? bytes : 0);
  }
}

void check_parameter(const Kernel& kernel, std::size_t index, std::size_t bytes) {
  if (bytes != size_of(kernel.params[index])) {
    fail(Fault::package, "kernel '", kernel.name, "': expected parameter ", index, " to be ",
         name_of(kernel.params[index]), ", but its code takes ",
         bytes != 0 ? concat(bytes, " bytes") : "no such parameter");
  }
}

void GpuFunction::configure(GpuDevice& device) {
  const Driver& driver = device.driver();
  const Info& info = device.info();
  const Kernel& wanted = kernel();
  int max_threads = 0;
  int fixed_shared = 0;
  driver.check(driver.function_get(&max_threads, cuda::kFunctionMaxThreadsPerBlock, handle_), "query", wanted.name);
  driver.check(driver.function_get(&fixed_shared, cuda::kFunctionSharedSizeBytes, handle_), "query", wanted.name);
  if (std::cmp_greater(wanted.threads, max_threads)) {
    fail(Fault::device, "kernel '", wanted.name, "' needs ", wanted.threads, " threads in a block, but ", info.name,
         " (", info.product, ") can give it ", max_threads);
  }
  if (const std::int64_t shared = std::int64_t{wanted.shared} + fixed_shared; shared > info.shared_memory) {
    fail(Fault::device, "kernel '", wanted.name, "' needs ", shared, " bytes of shared memory, but ", info.name, " (",
         info.product, ") has ", info.shared_memory);
  }
  if (wanted.pdl_added && wanted.cluster == 1 && fixed_shared == 0 && wanted.shared >= kLeastSpreadShared) {
    spread_over(info.processors, info.shared_memory + kReservedShared);
  }
  if (wanted.shared != 0) {
    driver.check(
        driver.function_set(handle_, cuda::kFunctionMaxDynamicSharedSizeBytes, static_cast<int>(shared_for(1))),
        "set the shared memory of", wanted.name);
  }
  if (wanted.cluster > kPortableCluster) {
    driver.check(driver.function_set(handle_, cuda::kFunctionNonPortableClusterSizeAllowed, 1),
                 "allow large clusters for", wanted.name);
  }
  if (wanted.cooperative) {
    int blocks = 0;
    driver.check(driver.occupancy(&blocks, handle_, static_cast<int>(wanted.threads), wanted.shared), "query",
                 wanted.name);
    set_resident_blocks(blocks * info.processors);
  }
}

KernelCall::KernelCall(GpuDevice& device, const Launch& launch) : device_(device) {
  const auto& args = launch.args;
  if (launch.kind == Launch::Kind::kernel) {
    set_kernel(launch);
  } else if (launch.kind == Launch::Kind::copy) {
    const CopyRange range{to_address(args[0]), to_address(args[1]), static_cast<std::int64_t>(args[2])};
    set_copies({&range, 1});
  } else if (launch.kind == Launch::Kind::fill) {
    std::ranges::copy(args, set_builtin(device.builtins().fill(), static_cast<std::int64_t>(args[1] / 16)).begin());
  } else {
    std::ranges::fill(set_builtin(device.builtins().fill(), 0), 0);
  }
}

KernelCall::KernelCall(GpuDevice& device, std::span<const CopyRange> ranges) : device_(device) { set_copies(ranges); }

KernelCall::KernelCall(GpuDevice& device, const StridedCopy& copy) : device_(device) {
  auto word = set_builtin(device.builtins().gather(), copy.units()).begin();
  *word++ = to_word(copy.to);
  *word++ = to_word(copy.from);
  *word++ = static_cast<std::uint64_t>(copy.units());
  *word++ = static_cast<std::uint64_t>(copy.unit);
  *word++ = copy.rank;
  for (const StridedCopy::Axis& axis : copy.axes) {
    for (const std::int64_t number : {axis.size, axis.to, axis.from}) {
      *word++ = static_cast<std::uint64_t>(number);
    }
  }
}

void KernelCall::set_kernel(const Launch& launch) {
  const Kernel& kernel = launch.function->kernel();
  std::vector<void*>& pointers = scratch().pointers;
  pointers.resize(launch.args.size());
  for (std::size_t i = 0; i < pointers.size(); ++i) {
    const void* value = &launch.args[i];
    if (kernel.params[i] == ParamType::tensormap) {
      value = &launch.maps[launch.args[i]];
    }
    pointers[i] = const_cast<void*>(value); // NOLINT(*-const-cast): the driver only reads it.
  }
  pointers.push_back(nullptr); // For the driver to refuse, should the code take more than the plan says.
  name_ = kernel.name;
  node_.function = static_cast<const GpuFunction*>(launch.function)->handle();
  node_.grid = launch.grid;
  node_.block = {kernel.threads / (kernel.threads_y * kernel.threads_z), kernel.threads_y, kernel.threads_z};
  node_.shared = launch.shared;
  node_.parameters = pointers.data();
  if (kernel.cluster > 1) {
    attributes_[attribute_count_++] = {cuda::kLaunchClusterDimension, {kernel.cluster, 1, 1}};
  }
  if (kernel.cooperative) {
    attributes_[attribute_count_++] = {cuda::kLaunchCooperative, {1}};
  }
  early_ = launch.overlap != Launch::Overlap::none;
  if (early_) {
    attributes_[attribute_count_] = {cuda::kLaunchProgrammaticStreamSerialization, {1}};
  }
}

void KernelCall::set_copies(std::span<const CopyRange> ranges) {
  auto word =
      set_builtin(device_.builtins().copy(), std::ranges::max(ranges, {}, &CopyRange::bytes).bytes / 16).begin();
  node_.grid[1] = static_cast<unsigned>(ranges.size());
  for (const CopyRange& range : ranges) {
    *word++ = to_word(range.to);
    *word++ = to_word(range.from);
    *word++ = static_cast<std::uint64_t>(range.bytes);
  }
}

std::span<std::uint64_t> KernelCall::set_builtin(cuda::Handle function, std::int64_t threads) {
  Scratch& storage = scratch();
  storage.pointers.assign(1, storage.words.data());
  const std::int64_t blocks = std::min((threads / kBuiltinThreads) + 1, 32 * device_.info().processors);
  node_.function = function;
  node_.grid = {static_cast<unsigned>(blocks), 1, 1};
  node_.block = {kBuiltinThreads, 1, 1};
  node_.parameters = storage.pointers.data();
  return storage.words;
}

void KernelCall::launch(Stream stream) const {
  const cuda::LaunchConfig config{node_.grid, node_.block,        node_.shared,
                                  stream,     attributes_.data(), attribute_count_ + (early_ ? 1U : 0U)};
  const Driver& driver = device_.driver();
  driver.check(driver.launch(&config, node_.function, node_.parameters, nullptr), "launch kernel", name_);
}

} // namespace ingot::device
