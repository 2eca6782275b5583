#include "device/memory.hpp"

namespace ingot::device {
namespace {

View packed_like(const View& view, std::byte* data, bool on_host) {
  return {data, on_host, view.item, view.sizes, row_major_strides(view.sizes)};
}

} // namespace

void MovingArena::grow(std::int64_t bytes) {
  if (bytes > extent().bytes) {
    set_extent({blocks_.emplace_back(device_, bytes).data(), bytes});
    if (!keep_) {
      blocks_.erase(blocks_.begin(), blocks_.end() - 1);
    }
  }
}

void transfer(Device& device, const View& to, const View& from, Stream stream) {
  const std::int64_t bytes = to.elements() * to.item;
  if (bytes == 0) {
    return;
  }
  if (StridedCopy(to, from).contiguous()) {
    device.copy({to.data, from.data, bytes}, stream);
  } else if (to.on_host && from.on_host) {
    device.synchronize(stream);
    copy_on_host(to, from);
  } else if (!to.on_host && !from.on_host) {
    device.copy_strided(to, from, stream);
  } else {
    // Only packed bytes cross the bus, so pack the side that is not.
    const View& host = to.on_host ? to : from;
    const bool host_packed = StridedCopy(host, packed_like(host, nullptr, true)).contiguous();
    std::vector<std::byte> on_host(host_packed ? 0 : static_cast<std::size_t>(bytes));
    const Memory on_device = host_packed ? Memory(device, bytes) : Memory();
    const View middle = packed_like(to, host_packed ? on_device.data() : on_host.data(), !host_packed);
    transfer(device, middle, from, stream);
    transfer(device, to, middle, stream);
  }
  device.synchronize(stream);
}

void fill(Device& device, const Extent& extent, std::uint8_t value, Stream stream) {
  Launch launch;
  launch.kind = extent.bytes == 0 ? Launch::Kind::nothing : Launch::Kind::fill;
  launch.args = {to_word(extent.data), static_cast<std::uint64_t>(extent.bytes), value};
  device.launch(launch, stream);
}

} // namespace ingot::device
