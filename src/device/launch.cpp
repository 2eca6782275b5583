#include "device/launch.hpp"

#include <algorithm>
#include <limits>

#include "base/error.hpp"
#include "device/small_float.hpp"

namespace ingot::device {
namespace {

constexpr std::int64_t kMaxOuterBlocks = 65535;
// With more blocks for each SM, the first to come free hardly get more than the others.
constexpr std::int64_t kMostSpread = 3;
constexpr std::int64_t kSharedUnit = 128;

bool fits(ParamType type, std::int64_t value) {
  switch (type) {
  case ParamType::i8:
    return std::in_range<std::int8_t>(value);
  case ParamType::i16:
    return std::in_range<std::int16_t>(value);
  case ParamType::i32:
    return std::in_range<std::int32_t>(value);
  case ParamType::u8:
    return std::in_range<std::uint8_t>(value);
  case ParamType::u16:
    return std::in_range<std::uint16_t>(value);
  case ParamType::u32:
    return std::in_range<std::uint32_t>(value);
  default:
    return true;
  }
}

} // namespace

std::uint32_t Function::shared_for(std::int64_t blocks) const {
  if (blocks <= 0 || blocks > kMostSpread * spread_.processors) {
    return kernel_.shared;
  }
  const std::int64_t each = (blocks + spread_.processors - 1) / spread_.processors;
  const std::int64_t too_much_for_another = (spread_.shared / (each + 1)) + kSharedUnit - kReservedShared;
  return std::max(kernel_.shared, static_cast<std::uint32_t>(too_much_for_another));
}

void set_grid(Launch& launch, const Function& function, std::array<std::int64_t, 3> grid) {
  launch.kind = Launch::Kind::nothing;
  launch.overlap = Launch::Overlap::none;
  if (grid[0] == 0 || grid[1] == 0 || grid[2] == 0) {
    return;
  }
  for (std::size_t axis = 0; axis < 3; ++axis) {
    const std::int64_t blocks = axis == 0 ? function.kernel().cluster : 1;
    const std::int64_t limit = axis == 0 ? function.max_blocks() : kMaxOuterBlocks;
    if (grid[axis] < 0 || grid[axis] > limit || grid[axis] * blocks > limit) {
      fail(Fault::input, "kernel '", function.kernel().name, "': expected grid axis ", axis, " to be between 0 and ",
           limit / blocks, ", got ", grid[axis]);
    }
    launch.grid[axis] = static_cast<std::uint32_t>(grid[axis] * blocks);
  }
  const Kernel& kernel = function.kernel();
  const std::int64_t blocks = std::int64_t{launch.grid[0]} * launch.grid[1] * launch.grid[2];
  if (const std::optional<std::int64_t> resident = function.resident_blocks(); resident && blocks > *resident) {
    fail(Fault::device, "kernel '", kernel.name, "' is cooperative, so its ", blocks,
         " blocks must all run at once, but this GPU has room for ", *resident);
  }
  launch.shared = function.shared_for(blocks);
  if (kernel.pdl && !kernel.cooperative) {
    launch.overlap = kernel.pdl_added ? Launch::Overlap::any : Launch::Overlap::previous;
  }
  launch.kind = Launch::Kind::kernel;
  launch.function = &function;
}

std::uint64_t integer_argument(const Kernel& kernel, std::size_t parameter, std::int64_t value) {
  if (!fits(kernel.params[parameter], value)) {
    fail(Fault::input, "kernel '", kernel.name, "': expected argument ", parameter, " to fit ",
         name_of(kernel.params[parameter]), ", got ", value);
  }
  return static_cast<std::uint64_t>(value);
}

std::uint64_t float_argument(ParamType type, double value) {
  switch (type) {
  case ParamType::f16:
    return encode(kFloat16, value);
  case ParamType::bf16:
    return encode(kBFloat16, value);
  case ParamType::f32:
    return std::bit_cast<std::uint32_t>(static_cast<float>(value));
  default:
    return std::bit_cast<std::uint64_t>(value);
  }
}

} // namespace ingot::device
