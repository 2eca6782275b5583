// A kernel that starts early asks for enough shared memory that no SM takes more than its share of a small grid.

#include "runtime/fixture.hpp"

namespace ingot::test {
namespace {

class Spread : public Gpu {
protected:
  void SetUp() override {
    Gpu::SetUp();
    if (!IsSkipped() && std::stoi(info.target + 3) < 90) {
      GTEST_SKIP() << "needs sm_90 or later";
    }
    sms = static_cast<int>(info.processors);
  }

  /// Four launches of a block for each element of the input.
  Model load_up_to(int most, ingot_load_options options = {}) const {
    VariantBuilder v;
    const E n = v.size("n", 0, 0, concat("'min': 1, 'max': ", most));
    v.input({n});
    const Ref out = v.output({7});
    for (int step = 0; step < 4; ++step) {
      v.add(v.step("launch", {v.operand(out, "w")},
                   concat("'alternatives': [{'kernel': ", int{kGeometry}, ", 'grid': ", v.ids({n, 1, 1}),
                          ", 'args': [{'operand': 0}]}]")));
    }
    return load(v, options);
  }

  /// How many blocks of that launch fit into an SM's shared memory. The driver keeps 1 KiB for each.
  int room(const Model& model, int blocks) const {
    const std::int32_t shared = ints(call(model, {Tensor(device, Ints(blocks))})).back();
    EXPECT_GE(shared, 32768);
    return (static_cast<int>(info.shared_memory) + 1024) / (shared + 1024);
  }

  [[nodiscard]] int most_room() const { return (static_cast<int>(info.shared_memory) + 1024) / (32768 + 1024); }

  int sms = 0;
};

TEST_F(Spread, ADirectLaunchLeavesEachSmRoomForItsShare) {
  const Model model = load_up_to(9 * sms, {.no_graphs = 1});
  for (const int blocks : {1, sms, sms + 1, 2 * sms, 3 * sms}) {
    EXPECT_EQ(room(model, blocks), std::min((blocks + sms - 1) / sms, most_room())) << blocks;
  }
  EXPECT_EQ(room(model, (3 * sms) + 1), most_room());
}

TEST_F(Spread, AForeseenGraphSuitsTheLargestGridOfItsClass) {
  const Model model = load_up_to(2 * sms);
  EXPECT_EQ(room(model, sms / 2), 1);
  for (const int blocks : {1, 2 * sms, sms, sms + 1, 5}) {
    EXPECT_EQ(room(model, blocks), 2) << blocks;
  }
  EXPECT_EQ(model.stats().direct_launches, 0);
  EXPECT_EQ(room(model, sms / 2), 1);
}

TEST_F(Spread, NoGraphRunsAGridThatItWouldHoldBack) {
  const Model model = load_up_to(2 * sms, {.max_graphs = 1});
  int blocks = 0;
  ASSERT_TRUE(eventually([&] {
    blocks = (blocks % sms) + 1;
    const std::uint64_t before = model.stats().direct_launches;
    return room(model, blocks) == 1 && blocks > 1 && model.stats().direct_launches == before;
  }));
  EXPECT_EQ(room(model, sms + 1), 2);
}

} // namespace
} // namespace ingot::test
