#include "compiler/codegen/configs.hpp"

#include <algorithm>
#include <bit>

namespace ingot::compiler {
namespace {

// About twice the multiprocessors of a large GPU.
constexpr std::int64_t kPrograms = 256;
constexpr std::int64_t kLongRow = 16384;
// With so many elements in short rows, a GPU cannot start a program for each row as fast as it could finish them.
constexpr std::int64_t kManyElements = 1 << 22;
constexpr std::int64_t kBlockOfShortRows = 2048;

/// The power of two that covers `size`, within the bounds.
std::int64_t fit(std::int64_t size, std::int64_t least, std::int64_t most) {
  return static_cast<std::int64_t>(
      std::bit_ceil(static_cast<std::uint64_t>(std::clamp(size, least, std::max(least, most)))));
}

Config with_warps(std::int64_t rows, std::int64_t columns, std::int64_t per_thread) {
  return {rows, columns, fit(rows * columns / (32 * per_thread), 1, 16)};
}

std::vector<Config> reduction_configs(const Geometry& geometry, std::int64_t rows, std::int64_t columns) {
  std::vector<Config> found;
  if (const std::int64_t wide = geometry.whole_columns;
      !geometry.across && wide != 0 && wide < kBlockOfShortRows && rows >= kManyElements / wide) {
    found.push_back({kBlockOfShortRows / wide, wide, 4});
  }
  // Larger programs mean fewer rows at a time, so that a long one is still in the L2 cache for the next loop.
  const bool long_rows = !geometry.across && columns >= kLongRow;
  for (const std::int64_t elements : {long_rows ? 4096 : 2048, long_rows ? 2048 : 512, 8192}) {
    const std::int64_t least_rows = geometry.across ? fit(rows, 1, 16) : 1;
    const std::int64_t wide = geometry.whole_columns != 0 ? geometry.whole_columns
                              : geometry.across ? fit(columns, 8, elements / fit(rows / kPrograms, least_rows, 64))
                                                : fit(columns, 128, elements);
    const std::int64_t high = fit(rows / kPrograms, least_rows, (geometry.across ? elements : elements / 2) / wide);
    // With few programs, more warps shorten each.
    const std::int64_t per_thread = rows / high < kPrograms ? 4 : 8;
    found.insert(found.end(), {with_warps(high, wide, per_thread), with_warps(high, wide, 4 * per_thread)});
  }
  return found;
}

} // namespace

Geometry geometry_of(const Program& program, const Group& group) {
  Geometry geometry{group.kind, group.inner != 1};
  if (group.kind == Group::Kind::reduction) {
    const bool scans =
        std::ranges::any_of(group.members, [&](const auto& m) { return program[m.value].op == Op::scan; });
    const long double most = geometry.across ? 64 : !group.columns.constant() ? 512 : scans ? 2048 : kLongestSide;
    if (const long double high = group.columns.interval().high; high <= most) {
      geometry.whole_columns = fit(static_cast<std::int64_t>(high), 2, kLongestSide);
    }
  }
  return geometry;
}

std::vector<Config> configs(const Geometry& geometry, std::int64_t rows, std::int64_t columns) {
  std::vector<Config> found;
  if (geometry.kind == Group::Kind::pointwise) {
    const std::int64_t block = fit(rows / 128, 256, 1024);
    found = {{block, 1, 4}, {block / 2, 1, 4}, {block, 1, 8}, {2 * block, 1, 4}, {2 * block, 1, 8}};
  } else if (geometry.kind == Group::Kind::tiled) {
    for (const std::int64_t side : {rows * columns < 4096 * kPrograms ? 32 : 64, 16, 32, 64, 128}) {
      const std::int64_t wide = fit(columns, 8, side);
      found.push_back(with_warps(fit(rows, 8, std::min<std::int64_t>(side * side, 4096) / wide), wide, side / 4));
    }
  } else {
    found = reduction_configs(geometry, rows, columns);
  }
  std::vector<Config> distinct;
  std::ranges::copy_if(found, std::back_inserter(distinct),
                       [&](auto c) { return std::ranges::count(distinct, c) == 0; });
  return distinct;
}

} // namespace ingot::compiler
