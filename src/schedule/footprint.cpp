#include "schedule/footprint.hpp"

#include <algorithm>

namespace ingot::schedule {
namespace {

// The proofs take every size to be at least 1, since an empty footprint is disjoint from any other.

/// The length of the range that holds the footprint, once axes that step by a multiple of `period` are left out.
Polynomial width(const Footprint& footprint, const Polynomial* period) {
  Polynomial result = footprint.item;
  for (const auto& [size, stride] : footprint.axes) {
    if (period == nullptr || !stride.multiple_of(*period)) {
      result = result + ((size - Polynomial(1)) * stride);
    }
  }
  return result;
}

bool ascends(const Footprint& footprint) {
  return std::ranges::all_of(footprint.axes, [](const Footprint::Axis& axis) { return axis.stride.non_negative(); });
}

/// Whether `b` starts after the end of `a`: outright, or within each period of one of `a`'s strides.
bool follows(const Footprint& a, const Footprint& b) {
  const Polynomial distance = b.offset - a.offset;
  if ((distance - width(a, nullptr)).non_negative()) {
    return true;
  }
  return std::ranges::any_of(a.axes, [&](const Footprint::Axis& axis) {
    const Polynomial& period = axis.stride;
    const auto clears = [&](const Polynomial& phase) {
      return (phase - width(a, &period)).non_negative() && (period - phase - width(b, &period)).non_negative();
    };
    return clears(distance) || clears(distance.reduced(period));
  });
}

} // namespace

std::optional<Footprint> footprint_of(const Operand& operand, std::span<const Polynomial> exprs) {
  if (!operand.region) {
    return std::nullopt;
  }
  Footprint result{exprs[operand.offset], Polynomial(operand.region->item), {}};
  for (std::size_t axis = 0; axis < operand.region->sizes.size(); ++axis) {
    result.axes.push_back({exprs[operand.region->sizes[axis]], exprs[operand.region->strides[axis]] * result.item});
  }
  return result;
}

bool provably_disjoint(const Footprint& a, const Footprint& b) {
  return ascends(a) && ascends(b) && (follows(a, b) || follows(b, a));
}

} // namespace ingot::schedule
