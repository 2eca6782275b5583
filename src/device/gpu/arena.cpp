#include <algorithm>

#include "base/error.hpp"
#include "device/gpu/gpu_device.hpp"
#include "device/memory.hpp"

namespace ingot::device {
namespace {

/// How many addresses an arena reserves for each byte that it needs. A process has only enough for about a thousand
/// whole cards, so all arenas together must stay within a multiple of the memory that they really hold.
constexpr std::size_t kAddressesPerByte = 64;

/// Physical memory, which can be mapped at several addresses.
class Pages {
public:
  Pages(const Driver& driver, std::size_t bytes, const cuda::AllocationProperties& properties, std::string_view what)
      : driver_(driver), bytes_(bytes) {
    driver.check(driver.pages_create(&handle_, bytes, &properties, 0), what);
  }
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;
  ~Pages() { driver_.pages_release(handle_); }

  [[nodiscard]] std::uint64_t handle() const { return handle_; }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

private:
  const Driver& driver_;
  std::uint64_t handle_ = 0;
  std::size_t bytes_;
};

/// Reserved addresses, which are mapped from the first on.
class AddressRange {
public:
  AddressRange(const Driver& driver, std::size_t bytes, std::string_view what) : driver_(driver), bytes_(bytes) {
    void* base = nullptr;
    driver.check(driver.address_reserve(&base, bytes, 0, nullptr, 0), what);
    base_ = end_ = static_cast<std::byte*>(base);
  }
  AddressRange(const AddressRange&) = delete;
  AddressRange& operator=(const AddressRange&) = delete;
  ~AddressRange() {
    for (const auto& [address, bytes] : mappings_) {
      driver_.unmap(address, bytes);
    }
    driver_.address_free(base_, bytes_);
  }

  /// A failure leaves it as it was.
  void append(const Pages& pages, const cuda::Location& location, std::string_view what) {
    mappings_.reserve(mappings_.size() + 1);
    driver_.check(driver_.map(end_, pages.bytes(), 0, pages.handle(), 0), what);
    const cuda::AccessDescription access{location};
    if (const cuda::Result result = driver_.set_access(end_, pages.bytes(), &access, 1); result != cuda::kSuccess) {
      driver_.unmap(end_, pages.bytes());
      driver_.check(result, what);
    }
    end_ += mappings_.emplace_back(end_, pages.bytes()).second;
  }

  [[nodiscard]] std::byte* base() const { return base_; }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

private:
  const Driver& driver_;
  std::size_t bytes_;
  std::byte* base_ = nullptr;
  std::byte* end_ = nullptr;
  std::vector<std::pair<std::byte*, std::size_t>> mappings_;
};

/// Grows by mapping more pages, so it seldom moves. When it outgrows its addresses, it maps the same pages into a
/// larger range as well: queued work and the caller's graphs go on using the old one.
class GpuArena final : public Arena {
public:
  explicit GpuArena(GpuDevice& device) : device_(device), driver_(device.driver()) {
    properties_.location.id = device.info().id.index;
    driver_.check(driver_.granularity(&page_, &properties_, 0), "query the GPU's page size");
  }
  GpuArena(const GpuArena&) = delete;
  GpuArena& operator=(const GpuArena&) = delete;

  ~GpuArena() override {
    const Scope scope(device_);
    ranges_.clear();
    pages_.clear();
  }

  void grow(std::int64_t bytes) override {
    if (bytes <= extent().bytes) {
      return;
    }
    const std::string what = concat("allocate ", bytes, " bytes for temporaries on ", device_.info().name);
    const std::size_t total = whole_pages(bytes);
    const std::size_t card = whole_pages(device_.info().total_memory);
    driver_.check(total > card ? cuda::kErrorOutOfMemory : cuda::kSuccess, what);
    pages_.reserve(pages_.size() + 1);
    auto more = std::make_unique<Pages>(driver_, total - static_cast<std::size_t>(extent().bytes), properties_, what);
    if (!ranges_.empty() && total <= ranges_.back()->bytes()) {
      ranges_.back()->append(*more, properties_.location, what);
    } else {
      auto range = std::make_unique<AddressRange>(driver_, std::min(total * kAddressesPerByte, card), what);
      for (const auto& pages : pages_) {
        range->append(*pages, properties_.location, what);
      }
      range->append(*more, properties_.location, what);
      ranges_.push_back(std::move(range));
    }
    pages_.push_back(std::move(more));
    set_extent({ranges_.back()->base(), static_cast<std::int64_t>(total)});
  }

  [[nodiscard]] std::int64_t rounded(std::int64_t bytes) const override {
    return static_cast<std::int64_t>(std::min<std::size_t>(whole_pages(bytes), INT64_MAX));
  }

private:
  [[nodiscard]] std::size_t whole_pages(std::int64_t bytes) const {
    return (static_cast<std::size_t>(bytes) + page_ - 1) / page_ * page_;
  }

  GpuDevice& device_;
  const Driver& driver_;
  cuda::AllocationProperties properties_;
  std::size_t page_ = 0;
  std::vector<std::unique_ptr<Pages>> pages_;
  std::vector<std::unique_ptr<AddressRange>> ranges_; ///< the one in use is last
};

} // namespace

std::unique_ptr<Arena> GpuDevice::make_arena() {
  if (info().virtual_memory) {
    return std::make_unique<GpuArena>(*this);
  }
  return std::make_unique<MovingArena>(*this);
}

} // namespace ingot::device
