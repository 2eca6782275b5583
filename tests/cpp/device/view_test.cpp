#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>
#include <set>

#include "device/small_float.hpp"
#include "device/view.hpp"

namespace ingot::device {
namespace {

std::vector<std::int64_t> element_offsets(const View& view) {
  std::vector<std::int64_t> offsets;
  for (std::int64_t i = 0; i < view.elements(); ++i) {
    std::int64_t offset = 0;
    std::int64_t rest = i;
    for (std::size_t axis = 0; axis < view.sizes.size(); rest /= view.sizes[axis++]) {
      offset += rest % view.sizes[axis] * view.strides[axis] * view.item;
    }
    offsets.push_back(offset);
  }
  return offsets;
}

TEST(View, RandomCopiesMatchOneElementAtATime) {
  std::mt19937 engine(1);
  const auto below = [&](int limit) { return static_cast<std::int64_t>(engine() % limit); };
  std::vector<std::byte> source(8192);
  std::ranges::generate(source, [&] { return static_cast<std::byte>(engine()); });
  int copies = 0;
  for (int round = 0; round < 3000; ++round) {
    std::vector<std::byte> got(source.size());
    std::vector<std::byte> expected(source.size());
    View to{&got[4096 + (below(2) * below(16))], true, std::int64_t{1} << below(4), {}, {}};
    to.sizes.resize(below(4));
    std::ranges::generate(to.sizes, [&] { return below(5); });
    View from{&source[4096 + (below(2) * below(16))], true, to.item, to.sizes, row_major_strides(to.sizes)};
    to.strides = from.strides;
    for (View* view : {&to, &from}) {
      std::ranges::for_each(view->strides,
                            [&](std::int64_t& stride) { stride = below(3) == 0 ? below(41) - 20 : stride; });
    }
    const auto targets = element_offsets(to);
    if (std::set(targets.begin(), targets.end()).size() != targets.size()) {
      EXPECT_TRUE(to.may_overlap_itself());
      continue;
    }
    const auto origins = element_offsets(from);
    for (std::size_t i = 0; i < targets.size(); ++i) {
      std::memcpy(&expected[to.data - got.data() + targets[i]], from.data + origins[i], to.item);
    }
    copy_on_host(to, from);
    ASSERT_EQ(got, expected) << round;
    ++copies;
  }
  EXPECT_GT(copies, 2000);
}

TEST(View, ADenseCopyIsOneRunInAnyOrderOfAxes) {
  const View view{nullptr, true, 2, {3, 1, 8, 5}, {8, 99, 1, 24}};
  EXPECT_TRUE(StridedCopy(view, view).contiguous());
  EXPECT_FALSE(view.may_overlap_itself());
}

TEST(SmallFloat, EveryValueSurvivesAndTiesGoToEven) {
  EXPECT_EQ(decode(kFloat16, 0x7bff), 65504);
  EXPECT_EQ(decode(kFloat16, 1), 0x1p-24);
  for (const SmallFloat& format : {kFloat16, kBFloat16, kFloat8E5M2}) {
    for (std::uint32_t bits = 0; bits + 1 < format.infinity(); ++bits) {
      const double value = decode(format, bits);
      ASSERT_EQ(encode(format, -value), bits | format.sign());
      ASSERT_EQ(encode(format, std::midpoint(value, decode(format, bits + 1))), bits + (bits % 2));
    }
    EXPECT_EQ(encode(format, 1e300), format.infinity());
    EXPECT_TRUE(std::isnan(decode(format, encode(format, NAN))));
  }
}

} // namespace
} // namespace ingot::device
