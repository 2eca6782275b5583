#include "device/gpu/gpu_device.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "device/gpu/builtins.hpp"
#include "device/gpu/flow.hpp"
#include "device/gpu/function.hpp"
#include "device/gpu/patches.hpp"

namespace ingot::device {
namespace {

constexpr std::array<std::string_view, 6> kBlackwell{"sm_100", "sm_101", "sm_103", "sm_110", "sm_120", "sm_121"};

/// Whether the tensor spans less than 128 KiB.
bool is_small(const TensorMapShape& shape) {
  constexpr std::int64_t kBytes = std::int64_t{128} << 10;
  const auto capped = [&](std::int64_t number) { return std::clamp<std::int64_t>(number, 0, kBytes); };
  std::int64_t elements = 1;
  for (std::size_t axis = 0; axis < shape.map->box.size(); ++axis) {
    elements += capped(shape.sizes[axis] - 1) * capped(shape.strides[axis]);
  }
  return elements * shape.map->item < kBytes;
}

} // namespace

std::vector<Info> list_gpus(const Driver& driver) {
  int count = 0;
  driver.check(driver.device_count(&count), "count the GPUs");
  int version = 0;
  driver.check(driver.version(&version), "query the driver");
  std::vector<Info> infos;
  for (int index = 0; index < count; ++index) {
    int device = 0;
    driver.check(driver.device_get(&device, index), "find a GPU");
    const auto attribute = [&](int which) {
      int value = 0;
      driver.check(driver.device_attribute(&value, which, device), "query a GPU");
      return value;
    };
    std::array<char, 256> product{};
    std::size_t memory = 0;
    driver.check(driver.device_name(product.data(), product.size() - 1, device), "query a GPU");
    driver.check(driver.device_memory(&memory, device), "query a GPU");
    const int architecture =
        (10 * attribute(cuda::kDeviceComputeCapabilityMajor)) + attribute(cuda::kDeviceComputeCapabilityMinor);
    infos.push_back({.id = {Kind::cuda, index},
                     .name = concat("cuda:", index),
                     .target = concat("sm_", architecture),
                     .product = product.data(),
                     .architecture = architecture,
                     .processors = attribute(cuda::kDeviceMultiprocessorCount),
                     .max_threads = attribute(cuda::kDeviceMaxThreadsPerBlock),
                     .shared_memory = attribute(cuda::kDeviceMaxSharedMemoryOptIn),
                     .total_memory = static_cast<std::int64_t>(memory),
                     .driver_version = version,
                     .virtual_memory = attribute(cuda::kDeviceVirtualMemory) != 0,
                     .host_page_tables = attribute(cuda::kDeviceHostPageTables) != 0});
  }
  return infos;
}

GpuDevice::GpuDevice(const Driver& driver, const Info& info) : Device(info), driver_(driver) {
  int device = 0;
  driver.check(driver.device_get(&device, info.id.index), "find", info.name);
  driver.check(driver.context_retain(&context_, device), "create a context on", info.name);
}

GpuDevice::~GpuDevice() = default;

// While any thread captures a stream, the driver by default forbids every thread to allocate or to wait. Nothing that
// Ingot allocates or waits for belongs to a capture, so a scope lifts that.
std::uint64_t GpuDevice::enter() noexcept {
  cuda::Handle current = nullptr;
  driver_.context_current(&current);
  const bool pushed = current != context_ && driver_.context_push(context_) == cuda::kSuccess;
  int mode = cuda::kCaptureModeRelaxed;
  driver_.capture_mode(&mode);
  return (2 * static_cast<std::uint64_t>(mode)) + (pushed ? 1 : 0);
}

void GpuDevice::leave(std::uint64_t token) noexcept {
  auto mode = static_cast<int>(token / 2);
  driver_.capture_mode(&mode);
  if (token % 2 == 1) {
    cuda::Handle popped = nullptr;
    driver_.context_pop(&popped);
  }
}

const PatchKernel& GpuDevice::patch_kernel() {
  const std::scoped_lock lock(mutex_);
  if (!patch_kernel_) {
    patch_kernel_ = std::make_unique<PatchKernel>(*this);
  }
  return *patch_kernel_;
}

const DecideKernel& GpuDevice::decide_kernel() {
  const std::scoped_lock lock(mutex_);
  if (!decide_kernel_) {
    decide_kernel_ = std::make_unique<DecideKernel>(*this);
  }
  return *decide_kernel_;
}

const Builtins& GpuDevice::builtins() {
  const std::scoped_lock lock(mutex_);
  if (!builtins_) {
    builtins_ = std::make_unique<Builtins>(*this);
  }
  return *builtins_;
}

std::byte* GpuDevice::allocate(std::int64_t bytes) {
  void* data = nullptr;
  if (const auto result = driver_.allocate(&data, static_cast<std::size_t>(std::max<std::int64_t>(bytes, 1)));
      result != cuda::kSuccess) {
    driver_.check(result, concat("allocate ", bytes, " bytes on ", info().name));
  }
  return static_cast<std::byte*>(data);
}

void GpuDevice::release(std::byte* data) noexcept {
  const Scope scope(*this);
  driver_.release(data);
}

std::unique_ptr<Function> GpuDevice::load(const Kernel& kernel, std::span<const std::byte> binary) {
  return std::make_unique<GpuFunction>(*this, kernel, binary);
}

void GpuDevice::launch(const Launch& launch, Stream stream) {
  if (launch.kind == Launch::Kind::library) {
    launch.routine->enqueue(launch.args, stream);
  } else if (launch.kind != Launch::Kind::nothing) {
    KernelCall(*this, launch).launch(stream);
  }
}

void GpuDevice::copy(const CopyRange& range, Stream stream) {
  if (range.bytes != 0) {
    driver_.check(driver_.copy(range.to, range.from, static_cast<std::size_t>(range.bytes), stream), "copy memory");
  }
}

void GpuDevice::copy_many(std::span<const CopyRange> ranges, Stream stream) {
  for (std::size_t i = 0; i < ranges.size(); i += Builtins::kMaxRanges) {
    KernelCall(*this, ranges.subspan(i, std::min(Builtins::kMaxRanges, ranges.size() - i))).launch(stream);
  }
}

void GpuDevice::copy_strided(const View& to, const View& from, Stream stream) {
  if (to.elements() != 0) {
    KernelCall(*this, StridedCopy(to, from)).launch(stream);
  }
}

std::byte* GpuDevice::allocate_pinned(std::int64_t bytes) {
  void* data = nullptr;
  const auto size = static_cast<std::size_t>(std::max<std::int64_t>(bytes, 1));
  driver_.check(driver_.pinned_allocate(&data, size, cuda::kPinnedPortable),
                concat("allocate ", bytes, " bytes of pinned host memory"));
  return static_cast<std::byte*>(data);
}

void GpuDevice::release_pinned(std::byte* data) noexcept {
  const Scope scope(*this);
  driver_.pinned_release(data);
}

bool GpuDevice::reads_late(const std::byte* host) {
  unsigned type = 0;
  void* answer = &type;
  driver_.check(driver_.pointer_attributes(1, &cuda::kPointerMemoryType, &answer, host), "query an address");
  return type != 0 || info().host_page_tables;
}

EncodedTensorMap GpuDevice::encode(const TensorMapShape& shape) {
  const TensorMap& map = *shape.map;
  const std::size_t rank = map.box.size();
  // The driver lists the innermost axis first, and leaves out its stride.
  std::array<std::uint64_t, 5> sizes{};
  std::array<std::uint64_t, 5> strides{};
  std::array<unsigned, 5> box{};
  constexpr std::array<unsigned, 5> kSteps{1, 1, 1, 1, 1};
  for (std::size_t axis = 0; axis < rank; ++axis) {
    sizes[rank - 1 - axis] = static_cast<std::uint64_t>(shape.sizes[axis]);
    strides[rank - 1 - axis] = static_cast<std::uint64_t>(shape.strides[axis]) * static_cast<std::uint64_t>(map.item);
    box[rank - 1 - axis] = map.box[axis];
  }
  if (shape.strides[rank - 1] != 1 && sizes[0] != 1) {
    fail(Fault::input, "tensor map: expected a last stride of 1, got ", shape.strides[rank - 1]);
  }
  EncodedTensorMap encoded;
  driver_.check(driver_.tensor_map(&encoded, static_cast<int>(map.type), static_cast<unsigned>(rank), shape.address,
                                   sizes.data(), &strides[1], box.data(), kSteps.data(), 0,
                                   static_cast<int>(map.swizzle), cuda::kTensorMapL2Promotion128, map.nan_fill ? 1 : 0),
                "encode a tensor map, whose sizes must be positive, and its address and strides multiples of 16 bytes");
  // NVIDIA's remedy for a fault of its driver, by which Blackwell may read outside a small tensor that has gaps. It is
  // seen in CUDA 13.2 too, so no version is exempt. Other cards may lay the map out differently.
  if (is_small(shape) && std::ranges::count(kBlackwell, info().target) != 0) {
    encoded.words[1] &= ~(std::uint64_t{1} << 21U);
  }
  return encoded;
}

} // namespace ingot::device
