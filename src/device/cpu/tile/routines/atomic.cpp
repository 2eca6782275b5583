// Atomics. All are sequentially consistent, which is at least what any kernel asks for.
#include <atomic>
#include <type_traits>

#include "base/error.hpp"
#include "device/cpu/tile/routines/bounds.hpp"
#include "device/cpu/tile/routines/narrow_float.hpp"

namespace ingot::tile {
namespace {

template <class Item> Item sum(Element element, Item a, Item b) {
  if (is_integer(element)) {
    return static_cast<Item>(a + b);
  }
  if constexpr (sizeof(Item) == 2) {
    return static_cast<Item>(element == Element::f16 ? Float16::encode(Float16::decode(a) + Float16::decode(b))
                                                     : BFloat16::encode(BFloat16::decode(a) + BFloat16::decode(b)));
  } else {
    using Float = std::conditional_t<sizeof(Item) == 4, float, double>;
    return std::bit_cast<Item>(std::bit_cast<Float>(a) + std::bit_cast<Float>(b));
  }
}

template <class Item> Item updated(const Access& access, Item old, Item value, Item expected) {
  using Signed = std::make_signed_t<Item>;
  switch (access.operation) {
  case Atomic::exchange:
    break;
  case Atomic::compare:
    return old == expected ? value : old;
  case Atomic::add:
    return sum(access.element, old, value);
  case Atomic::min:
    return static_cast<Signed>(old) < static_cast<Signed>(value) ? old : value;
  case Atomic::max:
    return static_cast<Signed>(old) > static_cast<Signed>(value) ? old : value;
  case Atomic::umin:
    return std::min(old, value);
  case Atomic::umax:
    return std::max(old, value);
  case Atomic::bit_and:
    return old & value;
  case Atomic::bit_or:
    return old | value;
  case Atomic::bit_xor:
    return old ^ value;
  }
  return value;
}

template <class Item> void update(const Step& step, Frame& frame) {
  using Lane = std::conditional_t<sizeof(Item) == 8, uint64_t, uint32_t>;
  const auto& access = step.get<Access>();
  Bounds bounds(step, frame, "atomic");
  auto* out = step.output<Lane>(frame);
  for (size_t row = 0, at = 0; row < access.rows; ++row) {
    for (size_t column = 0; column < access.columns; ++column, ++at) {
      out[at] = 0;
      if (step.input<int32_t>(frame, Access::row_mask)[row] == 0 ||
          step.input<int32_t>(frame, Access::mask)[row * access.mask_stride + column] == 0) {
        continue;
      }
      const size_t slot = row * access.index_stride + column;
      const int64_t index = access.wide_index ? step.input<int64_t>(frame, Access::index)[slot]
                                              : step.input<int32_t>(frame, Access::index)[slot];
      const uint64_t address =
          step.input<uint64_t>(frame, Access::row)[row] + static_cast<uint64_t>(index) * access.scale;
      bounds.check(address, sizeof(Item));
      if (address % sizeof(Item) != 0) {
        fail(Fault::device, "misaligned atomic", at_source(access.source),
             ": expected an address that is a multiple of ", sizeof(Item));
      }
      const auto value = static_cast<Item>(step.input<Lane>(frame, Access::value)[at]);
      const auto expected = static_cast<Item>(step.input<Lane>(frame, Access::expected)[at]);
      const std::atomic_ref<Item> cell(*Bounds::pointer<Item>(address));
      Item old = cell.load();
      while (!cell.compare_exchange_weak(old, updated(access, old, value, expected))) {
      }
      out[at] = old;
    }
  }
  if (step.count == 1) {
    std::fill_n(out + 1, lanes - 1, out[0]);
  }
}

} // namespace

Routine atomic_routine(const Access& access) {
  if (access.item == 2) {
    return update<uint16_t>;
  }
  return access.item == 4 ? update<uint32_t> : update<uint64_t>;
}

} // namespace ingot::tile
