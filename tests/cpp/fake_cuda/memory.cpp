#include <sys/mman.h>

#include <bit>
#include <cstring>

#include "fake_cuda/machine.hpp"

namespace ingot::fake {
namespace {

constexpr std::size_t kPage = std::size_t{2} << 20U;
constexpr std::align_val_t kAlignment{256};
constexpr int kGarbage = 0xcd;
/// A process has 128 TiB of addresses, and a real card 80 GiB of memory.
constexpr std::size_t kAddresses = kCardBytes * (128 << 10) / 80;

/// Shared memory, so that it can be mapped at several addresses.
struct Pages {
  void* data;
  std::size_t bytes;
};

int add_memory(void* address, std::size_t bytes) {
  auto* begin = static_cast<std::byte*>(address);
  machine().memory[begin] = begin + bytes;
  return 0;
}

} // namespace

bool Machine::on_device(const void* address) const {
  auto* at = static_cast<std::byte*>(const_cast<void*>(address));
  const auto after = memory.upper_bound(at);
  return after != memory.begin() && at < std::prev(after)->second;
}

FAKE_API cuMemAlloc_v2(void** address, std::size_t bytes) {
  return enter(__func__, [&] {
    if (bytes == 0 || bytes > kCardBytes) {
      return bytes == 0 ? kInvalidValue : cuda::kErrorOutOfMemory;
    }
    ++machine().control.handles;
    *address = std::memset(::operator new(bytes, kAlignment), kGarbage, bytes);
    return add_memory(*address, bytes);
  });
}

FAKE_API cuMemFree_v2(void* address) {
  return enter(__func__, [&] {
    machine().drain_all();
    machine().memory.erase(static_cast<std::byte*>(address));
    ::operator delete(address, kAlignment);
    return --machine().control.handles, 0;
  });
}

// Pinned memory counts as the device's: its copies wait in the stream.
FAKE_API cuMemHostAlloc(void** address, std::size_t bytes, unsigned /*flags*/) {
  return enter(__func__, [&] {
    const int result = cuMemAlloc_v2(address, bytes);
    if (result == 0) {
      machine().pinned.insert(static_cast<std::byte*>(*address));
    }
    return result;
  });
}

FAKE_API cuMemFreeHost(void* address) {
  return enter(__func__,
               [&] { return machine().pinned.erase(static_cast<std::byte*>(address)), cuMemFree_v2(address); });
}

FAKE_API cuPointerGetAttributes(unsigned count, const int* which, void** answers, void* address) {
  return enter(__func__, [&] {
    unsigned& type = *static_cast<unsigned*>(answers[0]) = 0;
    if (machine().on_device(address)) {
      type = machine().pinned.contains(std::prev(machine().memory.upper_bound(static_cast<std::byte*>(address)))->first)
                 ? 1
                 : 2;
    }
    return count == 1 && *which == cuda::kPointerMemoryType ? 0 : kInvalidValue;
  });
}

FAKE_API cuMemcpyAsync(void* to, const void* from, std::size_t bytes, void* handle) {
  return enter(__func__, [&] {
    Stream& stream = machine().stream(handle);
    if (!machine().on_device(to)) {
      stream.drain();
      std::memcpy(to, from, bytes);
    } else if (machine().on_device(from) || stream.capture) {
      stream.enqueue([=] { std::memcpy(to, from, bytes); });
    } else {
      stream.enqueue([to, held = std::string(static_cast<const char*>(from), bytes)] {
        held.copy(static_cast<char*>(to), held.size());
      });
    }
    return 0;
  });
}

FAKE_API cuMemGetAllocationGranularity(std::size_t* bytes, const void* /*properties*/, int /*option*/) {
  *bytes = kPage;
  return has_virtual_memory() ? 0 : kNotSupported;
}

FAKE_API cuMemAddressReserve(void** address, std::size_t bytes, std::size_t /*alignment*/, void* /*hint*/,
                             std::uint64_t /*flags*/) {
  return enter(__func__, [&] {
    if (bytes > kAddresses - machine().control.addresses) {
      return cuda::kErrorOutOfMemory;
    }
    machine().control.addresses += bytes;
    *address = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return ++machine().control.handles, 0;
  });
}

FAKE_API cuMemAddressFree(void* address, std::size_t bytes) {
  return enter(__func__, [&] {
    machine().control.addresses -= bytes;
    return --machine().control.handles, munmap(address, bytes);
  });
}

FAKE_API cuMemCreate(std::uint64_t* pages, std::size_t bytes, const void* /*properties*/, std::uint64_t /*flags*/) {
  return enter(__func__, [&] {
    if (bytes % kPage != 0) {
      return kInvalidValue;
    }
    void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    *pages = std::bit_cast<std::uint64_t>(new Pages{std::memset(data, kGarbage, bytes), bytes});
    return ++machine().control.handles, 0;
  });
}

FAKE_API cuMemRelease(std::uint64_t handle) {
  return enter(__func__, [&] {
    auto* pages = std::bit_cast<Pages*>(handle);
    return munmap(pages->data, pages->bytes), destroy<Pages>(pages);
  });
}

FAKE_API cuMemMap(void* address, std::size_t bytes, std::size_t /*offset*/, std::uint64_t handle,
                  std::uint64_t /*flags*/) {
  return enter(__func__, [&] {
    const Pages& pages = *std::bit_cast<Pages*>(handle);
    if (pages.bytes != bytes || mremap(pages.data, 0, bytes, MREMAP_MAYMOVE | MREMAP_FIXED, address) != address) {
      return kInvalidValue;
    }
    return ++machine().control.handles, mprotect(address, bytes, PROT_NONE);
  });
}

FAKE_API cuMemSetAccess(void* address, std::size_t bytes, const void* /*access*/, std::size_t /*count*/) {
  return enter(__func__, [&] { return mprotect(address, bytes, PROT_READ | PROT_WRITE) + add_memory(address, bytes); });
}

// Unlike freeing, this waits for nothing: work that is still queued on these addresses will crash the test.
FAKE_API cuMemUnmap(void* address, std::size_t bytes) {
  return enter(__func__, [&] {
    machine().memory.erase(static_cast<std::byte*>(address));
    const void* left = mmap(address, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
    return --machine().control.handles, left == address ? 0 : kInvalidValue;
  });
}

} // namespace ingot::fake
