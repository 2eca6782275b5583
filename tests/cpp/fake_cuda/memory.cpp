#include <sys/mman.h>

#include <cstring>

#include "fake_cuda/machine.hpp"

namespace ingot::fake {
namespace {

constexpr std::size_t kPage = std::size_t{2} << 20U;
constexpr std::align_val_t kAlignment{256};
constexpr int kGarbage = 0xcd;

int add_memory(void* address, std::size_t bytes) {
  auto* begin = static_cast<std::byte*>(address);
  std::memset(begin, kGarbage, bytes);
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
    if (bytes == 0 || bytes > 1U << 30U) {
      return bytes == 0 ? kInvalidValue : cuda::kErrorOutOfMemory;
    }
    ++machine().control.handles;
    *address = ::operator new(bytes, kAlignment);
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
  return enter(__func__, [&] { return cuMemAlloc_v2(address, bytes); });
}

FAKE_API cuMemFreeHost(void* address) {
  return enter(__func__, [&] { return cuMemFree_v2(address); });
}

FAKE_API cuMemcpyAsync(void* to, const void* from, std::size_t bytes, void* handle) {
  return enter(__func__, [&] {
    Stream& stream = machine().stream(handle);
    if (!machine().on_device(to)) {
      stream.drain();
      std::memcpy(to, from, bytes);
    } else if (machine().on_device(from)) {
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
  return 0;
}

FAKE_API cuMemAddressReserve(void** address, std::size_t bytes, std::size_t /*alignment*/, void* /*hint*/,
                             std::uint64_t /*flags*/) {
  return enter(__func__, [&] {
    *address = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return ++machine().control.handles, 0;
  });
}

FAKE_API cuMemAddressFree(void* address, std::size_t bytes) {
  return enter(__func__, [&] { return --machine().control.handles, munmap(address, bytes); });
}

FAKE_API cuMemCreate(std::uint64_t* pages, std::size_t bytes, const void* /*properties*/, std::uint64_t /*flags*/) {
  return enter(__func__, [&] {
    *pages = bytes;
    return bytes % kPage != 0 ? kInvalidValue : (++machine().control.handles, 0);
  });
}

FAKE_API cuMemRelease(std::uint64_t /*pages*/) {
  return enter(__func__, [] { return --machine().control.handles, 0; });
}

FAKE_API cuMemMap(void* /*address*/, std::size_t bytes, std::size_t /*offset*/, std::uint64_t pages,
                  std::uint64_t /*flags*/) {
  return enter(__func__, [&] { return pages != bytes ? kInvalidValue : (++machine().control.handles, 0); });
}

FAKE_API cuMemSetAccess(void* address, std::size_t bytes, const void* /*access*/, std::size_t /*count*/) {
  return enter(__func__, [&] { return mprotect(address, bytes, PROT_READ | PROT_WRITE) + add_memory(address, bytes); });
}

// Unlike freeing, this waits for nothing: work that is still queued on these addresses will crash the test.
FAKE_API cuMemUnmap(void* address, std::size_t bytes) {
  return enter(__func__, [&] {
    machine().memory.erase(static_cast<std::byte*>(address));
    return --machine().control.handles, mprotect(address, bytes, PROT_NONE);
  });
}

} // namespace ingot::fake
