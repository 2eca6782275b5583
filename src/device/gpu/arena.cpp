#include <algorithm>

#include "base/error.hpp"
#include "device/gpu/gpu_device.hpp"

namespace ingot::device {
namespace {

/// Reserves addresses for all of the GPU's memory and maps pages as needed, so graphs stay valid when it grows.
class GpuArena final : public Arena {
public:
  explicit GpuArena(GpuDevice& device) : device_(device), driver_(device.driver()) {
    properties_.location.id = device.info().id.index;
    driver_.check(driver_.granularity(&page_, &properties_, 0), "query the GPU's page size");
    reserved_ = whole_pages(device.info().total_memory);
    void* base = nullptr;
    driver_.check(driver_.address_reserve(&base, reserved_, 0, nullptr, 0), "reserve addresses for temporaries");
    set_extent({static_cast<std::byte*>(base), 0});
  }
  GpuArena(const GpuArena&) = delete;
  GpuArena& operator=(const GpuArena&) = delete;

  ~GpuArena() override {
    const Scope scope(device_);
    std::byte* next = extent().data;
    for (const std::size_t bytes : mappings_) {
      driver_.unmap(next, bytes);
      next += bytes;
    }
    driver_.address_free(extent().data, reserved_);
  }

  void grow(std::int64_t bytes) override {
    if (bytes <= extent().bytes) {
      return;
    }
    const std::size_t total = whole_pages(bytes);
    const std::size_t more = total - static_cast<std::size_t>(extent().bytes);
    mappings_.reserve(mappings_.size() + 1);
    driver_.check(total > reserved_ ? cuda::kErrorOutOfMemory : map(extent().data + extent().bytes, more),
                  concat("allocate ", bytes, " bytes for temporaries on ", device_.info().name));
    mappings_.push_back(more);
    set_extent({extent().data, static_cast<std::int64_t>(total)});
  }

  [[nodiscard]] std::int64_t rounded(std::int64_t bytes) const override {
    return static_cast<std::int64_t>(std::min<std::size_t>(whole_pages(bytes), INT64_MAX));
  }

private:
  [[nodiscard]] std::size_t whole_pages(std::int64_t bytes) const {
    return (static_cast<std::size_t>(bytes) + page_ - 1) / page_ * page_;
  }

  cuda::Result map(std::byte* address, std::size_t bytes) {
    std::uint64_t pages = 0;
    cuda::Result result = driver_.pages_create(&pages, bytes, &properties_, 0);
    if (result != cuda::kSuccess) {
      return result;
    }
    result = driver_.map(address, bytes, 0, pages, 0);
    driver_.pages_release(pages); // The mapping keeps them.
    if (result != cuda::kSuccess) {
      return result;
    }
    const cuda::AccessDescription access{properties_.location};
    result = driver_.set_access(address, bytes, &access, 1);
    if (result != cuda::kSuccess) {
      driver_.unmap(address, bytes);
    }
    return result;
  }

  GpuDevice& device_;
  const Driver& driver_;
  cuda::AllocationProperties properties_;
  std::size_t page_ = 0;
  std::size_t reserved_ = 0;
  std::vector<std::size_t> mappings_;
};

} // namespace

std::unique_ptr<Arena> GpuDevice::make_arena() { return std::make_unique<GpuArena>(*this); }

} // namespace ingot::device
