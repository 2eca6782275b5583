// Loading is measured in counts, which do not depend on what else the machine is doing.

#include <gtest/gtest.h>
#include <ingot/ingot.hpp>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <filesystem>
#include <new>

#include "base/error.hpp"
#include "package/write.hpp"
#include "plan/fields.hpp"
#include "plan/read.hpp"

namespace {

std::atomic<std::uint64_t> allocations;
std::atomic<std::uint64_t> allocated_bytes;
// Loading has several threads, and an increment that one of them loses matters less than a lock would cost.
std::uint64_t comparisons = 0;

} // namespace

void* operator new(std::size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  ++allocations;
  allocated_bytes += bytes;
  return std::malloc(std::max<std::size_t>(bytes, 1));
}
void* operator new(std::size_t bytes) {
  if (void* data = operator new(bytes, std::nothrow)) {
    return data;
  }
  throw std::bad_alloc();
}
void operator delete(void* data) noexcept { std::free(data); }
void operator delete(void* data, std::size_t /*bytes*/) noexcept { std::free(data); }

// A runtime that is built for the fuzzers calls these at each comparison of two integers.
extern "C" void __sanitizer_cov_trace_cmp4(std::uint32_t /*a*/, std::uint32_t /*b*/) { ++comparisons; }
extern "C" void __sanitizer_cov_trace_cmp8(std::uint64_t /*a*/, std::uint64_t /*b*/) { ++comparisons; }
extern "C" void __sanitizer_cov_trace_const_cmp4(std::uint32_t /*a*/, std::uint32_t /*b*/) { ++comparisons; }
extern "C" void __sanitizer_cov_trace_const_cmp8(std::uint64_t /*a*/, std::uint64_t /*b*/) { ++comparisons; }

namespace ingot {
namespace {

constexpr std::string_view kBareManifest = R"({"targets":["cpu"],"weights":[]})";

std::string plan_with(std::string_view variant) {
  return concat(R"({"target":"cpu","kernels":[],"entries":[{"name":"forward","inputs":[],"variants":[{)", variant,
                "}]}]}");
}

/// Each group of five steps has a temporary, a symbol, a segment, a read and a loop of its own.
std::string plan_of(int steps) {
  std::string symbols;
  std::string exprs = R"(["int",0],["int",8])";
  std::string buffers = R"({"kind":"temp","bytes":1})";
  std::string list;
  const auto operand = [](int buffer, const char* access) {
    return concat(R"({"buffer":)", buffer, R"(,"offset":0,"access":")", access, "\"}");
  };
  for (int i = 0; i < steps / 5; ++i) {
    const char* comma = i == 0 ? "" : ",";
    symbols += concat(comma, R"({"name":"s","source":{"kind":"read"}})");
    exprs += concat(R"(,["symbol",)", i, "]");
    buffers += R"(,{"kind":"temp","bytes":1})";
    list += concat(comma, R"({"op":"read","dtype":"int64","symbols":[)", i, R"(],"operands":[)", operand(i, "r"), "]},",
                   R"({"op":"copy","bytes":)", i + 2, R"(,"operands":[)", operand(i, "r"), ',', operand(i + 1, "w"),
                   R"(]},{"op":"assert","condition":1},{"op":"loop","test":[],"condition":0,"body":[)",
                   R"({"op":"fill","bytes":1,"value":0,"operands":[)", operand(i + 1, "w"), "]}]}");
  }
  return plan_with(concat(R"("symbols":[)", symbols, R"(],"exprs":[)", exprs, R"(],"buffers":[)", buffers,
                          R"(],"steps":[)", list, "]"));
}

struct Cost {
  double allocations;
  double bytes;
  double comparisons;
};

template <class Body> Cost cost_of(Body body) {
  allocations = allocated_bytes = comparisons = 0;
  body();
  return {static_cast<double>(allocations), static_cast<double>(allocated_bytes), static_cast<double>(comparisons)};
}

Cost cost_of_loading(const std::string& plan) {
  const std::string path = concat(testing::TempDir(), "ingot-scaling-", getpid());
  write_package(path, {blob("__ingot__/manifest", kBareManifest), blob("__ingot__/plan/cpu", plan)});
  const Cost cost = cost_of([&] { const Model model(path, {.device = "cpu"}); });
  std::filesystem::remove(path);
  return cost;
}

TEST(Loading, TenTimesTheStepsTakeTenTimesTheWorkAndMemory) {
  const Cost small = cost_of_loading(plan_of(1'000));
  const Cost large = cost_of_loading(plan_of(10'000));
  EXPECT_GT(large.allocations, 9 * small.allocations);
  EXPECT_LT(large.allocations, 10.5 * small.allocations);
  // Vectors grow by doubling, so their bytes are not quite in proportion.
  EXPECT_LT(large.bytes, 11.5 * small.bytes);
  EXPECT_LE(large.comparisons, 10.5 * small.comparisons);
  RecordProperty("ratios", concat(large.allocations / small.allocations, ' ', large.bytes / small.bytes, ' ',
                                  large.comparisons / small.comparisons));
}

TEST(Loading, TheDepthOfAnExpressionCostsNoStack) {
  std::string exprs = R"("exprs":[["int",1])";
  constexpr int kDepth = 10'000;
  for (int i = 0; i < kDepth; ++i) {
    exprs += concat(R"(,["add",0,)", i, "]");
  }
  const Plan plan = read_plan(plan_with(exprs + R"(],"steps":[])"), read_manifest(kBareManifest));
  EXPECT_EQ(Values(plan.entries[0].variants[0].exprs, 0).integer(kDepth), kDepth + 1);
}

TEST(Loading, RefusesAListOverItsLimitBeforeParsingIt) {
  const Manifest manifest = read_manifest(kBareManifest);
  const auto refuses = [&](const std::string& variant, std::string_view message) {
    const std::string plan = plan_with(variant);
    std::string said;
    const Cost cost = cost_of([&] {
      try {
        read_plan(plan, manifest);
      } catch (const Error& error) {
        said = error.what();
      }
    });
    EXPECT_NE(said.find(message), std::string::npos) << said;
    EXPECT_LT(cost.bytes, 10'000);
  };
  // The elements are left out, since only commas count.
  const std::string half(kMaxSteps / 2, ',');
  refuses(concat(R"("steps":[)", half, R"({"then":[)", half, "]}]"), "more than 1000000 steps");
  refuses(concat(R"("exprs":[)", std::string(kMaxExprs, ','), "]"), "more than 4000000 expressions");
}

} // namespace
} // namespace ingot
