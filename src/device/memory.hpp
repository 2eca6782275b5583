#pragma once

#include <memory>
#include <vector>

#include "device/device.hpp"

namespace ingot::device {

/// One allocation on a device. Making one needs a Scope.
class Memory {
public:
  Memory() = default;
  Memory(Device& device, std::int64_t bytes) : data_(device.allocate(bytes), Release{&device, false}), bytes_(bytes) {}
  /// Host memory that the device reads and writes in a stream's order.
  static Memory pinned(Device& device, std::int64_t bytes) {
    Memory memory;
    memory.data_ = {device.allocate_pinned(bytes), Release{&device, true}};
    memory.bytes_ = bytes;
    return memory;
  }

  [[nodiscard]] std::byte* data() const { return data_.get(); }
  [[nodiscard]] std::int64_t bytes() const { return data_ ? bytes_ : 0; }
  [[nodiscard]] bool is_on(const Device& device) const { return data_ && data_.get_deleter().device == &device; }

private:
  struct Release {
    Device* device;
    bool pinned;
    void operator()(std::byte* data) const { pinned ? device->release_pinned(data) : device->release(data); }
  };
  std::unique_ptr<std::byte, Release> data_;
  std::int64_t bytes_ = 0;
};

/// An arena that grows by moving to a new allocation.
class MovingArena final : public Arena {
public:
  explicit MovingArena(Device& device) : device_(device) {}

  void grow(std::int64_t bytes) override;
  void keep_addresses() override { keep_ = true; }

private:
  Device& device_;
  std::vector<Memory> blocks_; ///< the one in use is last
  bool keep_ = false;
};

/// Copies between two views of one shape, each on the host or on the device, in the stream's order. It may allocate,
/// and returns when the copy is done.
void transfer(Device& device, const View& to, const View& from, Stream stream);

void fill(Device& device, const Extent& extent, std::uint8_t value, Stream stream);

} // namespace ingot::device
