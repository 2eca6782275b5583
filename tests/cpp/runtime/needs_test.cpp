// Load compares what each kernel relies on with the card and its driver.

#include "device/registry.hpp"
#include "runtime/fixture.hpp"

namespace ingot::test {
namespace {

class Needs : public Gpu {
protected:
  /// The plain kernel has these fields.
  void run(const std::string& fields) {
    PackageBuilder package;
    package.entry("forward", {chain(1)});
    package.combine_fields = fields;
    const Ints values = random(5);
    EXPECT_EQ(ints(call(load(package), {Tensor(device, values)})), chained(values, 1));
  }

  testing::AssertionResult refused(const std::string& fields, const Texts& parts) {
    return fails(INGOT_ERROR_DEVICE, parts, [&] { run(fields); });
  }

  [[nodiscard]] static const device::Info& card() { return device::describe({device::Kind::cuda, 0}); }
};

TEST_F(Needs, ThreadsAndSharedMemory) {
  EXPECT_TRUE(refused("'threads': 32, 'shared': 900000", {"combine", "900000", concat(info.shared_memory)}));
  EXPECT_TRUE(refused("'threads': 2048", {"combine", "2048", "1024"}));
}

TEST_F(Needs, TheDriversVersion) {
  // The tests' kernels are PTX, so that is the version that counts.
  run(concat("'threads': 32, 'cuda': 99000, 'ptx_cuda': ", card().driver_version));
  EXPECT_TRUE(refused("'threads': 32, 'ptx_cuda': 99010", {"combine", "CUDA 99.1", "PTX", "update"}));
  PackageBuilder package;
  package.entry("forward", {chain(1)});
  package.combine_code = "\177ELF";
  package.combine_fields = "'threads': 32, 'cuda': 99000";
  EXPECT_TRUE(fails(INGOT_ERROR_DEVICE, {"combine", "CUDA 99.0"}, [&] { load(package); }));
}

TEST_F(Needs, TheSmCount) {
  const std::int64_t count = card().processors;
  run(concat("'threads': 32, 'sm_count': ", count - 1));
  run(concat("'threads': 32, 'sm_exact': true, 'sm_count': ", count));
  EXPECT_TRUE(refused(concat("'threads': 32, 'sm_count': ", count + 1), {"at least", concat("has ", count)}));
  EXPECT_TRUE(refused(concat("'threads': 32, 'sm_exact': true, 'sm_count': ", count - 1), {"exactly"}));
}

TEST_F(Needs, RoomForAllBlocksOfACooperativeGrid) {
  const Model model = load(chain(3, {kCombineCooperative}));
  const Ints values = random(card().processors);
  const Texts parts{"cooperative", "100000 blocks"};
  EXPECT_TRUE(fails(INGOT_ERROR_DEVICE, parts, [&] { call(model, {Tensor(device, random(100000))}); }));
  EXPECT_EQ(ints(call(model, {Tensor(device, values)})), chained(values, 3));
  VariantBuilder fixed;
  const Ref a = fixed.input({100000});
  fixed.add(fixed.combine(fixed.output({100000}), a, a, 100000, 1, kCombineCooperative));
  EXPECT_TRUE(fails(INGOT_ERROR_DEVICE, parts, [&] { load(fixed); }));
}

} // namespace
} // namespace ingot::test
