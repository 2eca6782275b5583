#pragma once

// One step with every size and address filled in. The same record is launched directly or becomes a graph's node.

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "plan/plan.hpp"

namespace ingot::device {

/// The vendor's handle; null is the default stream.
using Stream = void*;

/// A kernel that a device has loaded. Only that device can launch it.
class Function {
public:
  static constexpr std::int64_t kMaxBlocks = (std::int64_t{1} << 31) - 1;
  /// Of an SM's shared memory, what the driver keeps for each block.
  static constexpr std::int64_t kReservedShared = 1024;

  explicit Function(Kernel kernel, std::int64_t max_blocks = kMaxBlocks)
      : kernel_(std::move(kernel)), max_blocks_(max_blocks) {}
  Function(const Function&) = delete;
  Function& operator=(const Function&) = delete;
  virtual ~Function() = default;

  [[nodiscard]] const Kernel& kernel() const { return kernel_; }
  /// Along the grid's first axis.
  [[nodiscard]] std::int64_t max_blocks() const { return max_blocks_; }
  /// How many blocks the device can run at once, if that bounds the grid, as it does for a cooperative kernel.
  [[nodiscard]] std::optional<std::int64_t> resident_blocks() const { return resident_blocks_; }
  /// The shared memory to ask for with a grid of so many blocks. It never grows with their number.
  [[nodiscard]] std::uint32_t shared_for(std::int64_t blocks) const;

protected:
  void set_resident_blocks(std::int64_t blocks) { resident_blocks_ = blocks; }
  /// A kernel that starts early fills the SMs that come free first, and may leave the others idle. From now on a small
  /// grid asks for so much of an SM's `shared` bytes that none can take more than its share of the blocks.
  void spread_over(std::int64_t processors, std::int64_t shared) { spread_ = {processors, shared}; }

private:
  Kernel kernel_;
  std::int64_t max_blocks_;
  std::optional<std::int64_t> resident_blocks_;
  struct Spread {
    std::int64_t processors = 0;
    std::int64_t shared = 0;
  } spread_;
};

/// A library call with everything chosen but its addresses. It queues the same kernels whatever those are, and it can
/// be captured. Thread-safe.
class Routine {
public:
  Routine() = default;
  Routine(const Routine&) = delete;
  Routine& operator=(const Routine&) = delete;
  virtual ~Routine() = default;

  virtual void enqueue(std::span<const std::uint64_t> args, Stream stream) const = 0;
};

struct Extent {
  std::byte* data = nullptr;
  std::int64_t bytes = 0;
  bool operator==(const Extent&) const = default;
};

struct alignas(128) EncodedTensorMap {
  std::array<std::uint64_t, 16> words{};
  bool operator==(const EncodedTensorMap&) const = default;
};

struct Launch {
  enum class Kind : std::uint8_t { nothing, kernel, fill, copy, library };
  /// Which kernel this one may start beside, by programmatic dependent launch.
  enum class Overlap : std::uint8_t { none, previous, any };
  Kind kind = Kind::nothing;
  Overlap overlap = Overlap::none;
  std::array<std::uint32_t, 3> grid{}; ///< in blocks, so already multiplied by the cluster size
  std::uint32_t shared = 0;            ///< see Function::shared_for
  const Function* function = nullptr;
  std::shared_ptr<const Routine> routine;
  /// A kernel's parameters, each in the low bytes of a word; a tensor map's word is its index in `maps`.
  /// A fill has {to, bytes, value}, and a copy {to, from, bytes}.
  std::vector<std::uint64_t> args;
  std::vector<EncodedTensorMap> maps;
  std::vector<Extent> bounds; ///< for a device that checks accesses: what each parameter may touch

  bool operator==(const Launch&) const = default;
  /// Whether a patch can make a graph's node of one into the other.
  [[nodiscard]] bool is_like(const Launch& other) const {
    return kind == other.kind && function == other.function && overlap == other.overlap;
  }
  /// It is no library call, cluster or cooperative launch, so any graph can hold it.
  [[nodiscard]] bool is_plain() const {
    return kind == Kind::kernel ? function->kernel().cluster == 1 && !function->kernel().cooperative
                                : kind != Kind::library;
  }
};

inline std::uint64_t to_word(const void* address) { return std::bit_cast<std::uint64_t>(address); }
inline std::byte* to_address(std::uint64_t word) { return std::bit_cast<std::byte*>(word); }

/// Sets the kind, the function, the grid, the shared memory and the overlap. A grid with a zero gives Kind::nothing.
/// One past the limits of an axis throws Fault::input, and a cooperative one that the device can't hold Fault::device.
void set_grid(Launch& launch, const Function& function, std::array<std::int64_t, 3> grid);

/// The word for a kernel's integer parameter. Throws Fault::input for a value that does not fit.
std::uint64_t integer_argument(const Kernel& kernel, std::size_t parameter, std::int64_t value);
/// The word for a floating parameter, rounded to nearest.
std::uint64_t float_argument(ParamType type, double value);

} // namespace ingot::device
