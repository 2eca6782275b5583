#include "run/placement.hpp"

#include <algorithm>

#include "base/error.hpp"

namespace ingot::run {

using schedule::Layout;
using schedule::Reuse;

namespace {

constexpr std::int64_t kSmallBytes = std::int64_t{64} << 20;
constexpr std::int64_t kMaxHeadroom = 8;

std::vector<std::int64_t> maxima(std::span<const std::int64_t> sizes, std::span<const std::int64_t> peaks) {
  std::vector<std::int64_t> result(sizes.begin(), sizes.end());
  for (std::size_t i = 0; i < peaks.size(); ++i) {
    result[i] = std::max(result[i], peaks[i]);
  }
  return result;
}

std::int64_t saturated_sum(std::span<const std::int64_t> sizes) {
  std::int64_t sum = 0;
  for (const std::int64_t size : sizes) {
    sum += std::min(size, std::int64_t{1} << 36);
  }
  return sum;
}

} // namespace

Placement::Placement(const Program& program, const Environment& environment)
    : program_(program), environment_(environment),
      small_bytes_(std::min(kSmallBytes, environment.options.max_memory /
                                             static_cast<std::int64_t>(environment.options.max_contexts))),
      too_large_(std::numeric_limits<std::int64_t>::max()) {}

Layout Placement::plan(std::span<const std::int64_t> sizes, Reuse reuse) const {
  Layout layout = plan_layout(program_.schedule, sizes, environment_.options.reuse ? reuse : Reuse::none);
  // The CPU runs steps in order and would hide a fault of the planner, so there the plan is checked instead.
  if (environment_.device.is_host()) {
    verify_layout(program_.variant, program_.schedule, layout);
  }
  return layout;
}

std::vector<std::int64_t> Placement::with_headroom(std::vector<std::int64_t> sizes, std::int64_t eighths) const {
  const Variant& variant = program_.variant;
  const auto varies = [&](ExprId id) { return variant.exprs[id].symbols != 0; };
  for (std::size_t i = 0; i < variant.buffers.size(); ++i) {
    const Buffer& buffer = variant.buffers[i];
    const bool grows = buffer.kind == Buffer::Kind::input
                           ? std::ranges::any_of(variant.inputs[buffer.index].sizes, varies)
                           : buffer.kind == Buffer::Kind::temp && varies(buffer.bytes);
    if (grows && sizes[i] < (std::int64_t{1} << 56)) {
      sizes[i] += sizes[i] * eighths / 8;
    }
  }
  return sizes;
}

Placement::Choice Placement::plan_small(std::span<const std::int64_t> sizes) const {
  std::vector<std::int64_t> peaks = maxima(sizes, small_.peaks);
  Layout layout = plan(peaks, Reuse::parallel);
  if (layout.bytes > small_bytes_) {
    return {};
  }
  const std::int64_t eighths = std::min(8 * small_bytes_ / std::max<std::int64_t>(layout.bytes, 1), 8 * kMaxHeadroom);
  if (const auto roomy = with_headroom(peaks, eighths - 8); roomy != peaks) {
    layout = plan(roomy, Reuse::parallel);
  }
  return {std::move(peaks), std::make_shared<const Layout>(std::move(layout))};
}

Placement::Choice Placement::plan_large(std::vector<std::int64_t> peaks, std::int64_t eighths) const {
  const std::vector<std::int64_t> sizes = with_headroom(peaks, eighths);
  Layout tight = plan(sizes, Reuse::tight);
  Layout parallel = plan(sizes, Reuse::parallel);
  const bool worth_edges = tight.bytes + (tight.bytes / 32) < parallel.bytes;
  return {std::move(peaks), std::make_shared<const Layout>(std::move(worth_edges ? tight : parallel))};
}

std::shared_ptr<const Layout> Placement::choose(std::span<const std::int64_t> sizes, const Reserve& reserve) {
  // A change of layout after a read has to move what is alive, so such a program does not switch back and forth.
  if (!(program_.late_temps && large_.layout)) {
    if (small_.layout && small_.layout->holds(sizes)) {
      return small_.layout;
    }
    if (const std::int64_t sum = saturated_sum(sizes); sum < too_large_) {
      if (Choice choice = plan_small(sizes); choice.layout) {
        reserve(choice.layout->bytes);
        small_ = std::move(choice);
        return small_.layout;
      }
      too_large_ = sum;
    }
  }
  if (large_.layout && large_.layout->holds(sizes)) {
    return large_.layout;
  }
  // The first large call gets exactly what it needs. Once sizes are seen to grow, leave room for that.
  Choice choice = plan_large(maxima(sizes, large_.peaks), large_.layout ? 1 : 0);
  try {
    reserve(choice.layout->bytes);
  } catch (const Error&) {
    choice = plan_large({sizes.begin(), sizes.end()}, 0);
    reserve(choice.layout->bytes);
  }
  large_ = std::move(choice);
  return large_.layout;
}

} // namespace ingot::run
