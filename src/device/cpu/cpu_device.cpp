#include "device/cpu/cpu_device.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <new>

#include "base/error.hpp"
#include "base/fork.hpp"
#include "device/cpu/tile/program.hpp"
#include "device/memory.hpp"

namespace ingot::device {
namespace {

constexpr std::align_val_t kAlignment{256};

/// Small pages would cost a fault each when they are filled, and then misses in the TLB in every call.
void prefer_huge_pages(std::byte* data, std::int64_t bytes) {
  constexpr std::uint64_t kHugePage = std::uint64_t{2} << 20U;
  const std::uint64_t begin = (to_word(data) + kHugePage - 1) / kHugePage * kHugePage;
  const std::uint64_t end = to_word(data + bytes) / kHugePage * kHugePage;
  if (begin < end) {
    ::madvise(to_address(begin), end - begin, MADV_HUGEPAGE);
  }
}

class TileFunction final : public Function {
public:
  TileFunction(const Kernel& kernel, std::span<const std::byte> binary)
      : Function(kernel), program_(tile::Program::parse(binary)) {
    const auto same = [](ParamType type, const std::string& name) {
      const std::string_view declared = name_of(type);
      return declared.starts_with('u') ? name == concat('i', declared.substr(1)) : name == declared;
    };
    if (!std::ranges::equal(kernel.params, program_.params(), same)) {
      fail(Fault::package, "kernel '", kernel.name, "': the plan's parameter types are not those of its tile program");
    }
  }

  void run(const Launch& launch) const {
    thread_local std::vector<tile::Argument> arguments;
    arguments.clear();
    for (std::size_t i = 0; i < launch.args.size(); ++i) {
      const Extent& bounds = launch.bounds[i];
      arguments.push_back({launch.args[i], to_word(bounds.data), to_word(bounds.data + bounds.bytes)});
    }
    program_.run({launch.grid[0], launch.grid[1], launch.grid[2]}, arguments);
  }

private:
  tile::Program program_;
};

class CpuDevice final : public Device {
public:
  using Device::Device;

  std::byte* allocate(std::int64_t bytes) override {
    // The system would grant more than it has, and end the process when the pages are touched.
    void* data = bytes > info().total_memory
                     ? nullptr
                     : ::operator new(static_cast<std::size_t>(bytes), kAlignment, std::nothrow);
    if (data == nullptr) {
      fail(Fault::device, "out of memory: cannot allocate ", bytes, " bytes on the CPU");
    }
    prefer_huge_pages(static_cast<std::byte*>(data), bytes);
    return static_cast<std::byte*>(data);
  }

  void release(std::byte* data) noexcept override { ::operator delete(data, kAlignment); }

  std::unique_ptr<Arena> make_arena() override { return std::make_unique<MovingArena>(*this); }

  std::unique_ptr<Function> load(const Kernel& kernel, std::span<const std::byte> binary) override {
    return std::make_unique<TileFunction>(kernel, binary);
  }

  void launch(const Launch& launch, Stream /*stream*/) override {
    const auto& args = launch.args;
    if (launch.kind == Launch::Kind::kernel) {
      static_cast<const TileFunction*>(launch.function)->run(launch);
    } else if (launch.kind == Launch::Kind::fill) {
      std::memset(to_address(args[0]), static_cast<int>(args[2]), args[1]);
    } else if (launch.kind == Launch::Kind::copy) {
      std::memmove(to_address(args[0]), to_address(args[1]), args[2]);
    }
  }

  void copy(const CopyRange& range, Stream /*stream*/) override {
    if (range.bytes != 0) {
      std::memmove(range.to, range.from, static_cast<std::size_t>(range.bytes));
    }
  }

  void copy_many(std::span<const CopyRange> ranges, Stream stream) override {
    for (const CopyRange& range : ranges) {
      copy(range, stream);
    }
  }

  void copy_strided(const View& to, const View& from, Stream /*stream*/) override { copy_on_host(to, from); }
};

Info describe_host() {
  Info info;
  info.name = info.target = "cpu";
  info.product = "CPU";
  info.processors = tile::thread_count();
  info.total_memory = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  return info;
}

struct Host {
  Info info = describe_host();
  CpuDevice device{info};
};

} // namespace

Device& cpu_device() {
  return made_once([] { return std::make_unique<Host>(); }).device;
}

} // namespace ingot::device
