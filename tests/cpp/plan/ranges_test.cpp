#include <gtest/gtest.h>

#include <algorithm>

#include "base/error.hpp"
#include "plan/read.hpp"
#include "plan/verify_ranges.hpp"

namespace ingot {
namespace {

/// Buffers: 0 is x, float32[n] with 1 <= n <= 100; 1 is a weight of 16 bytes; 2 is an output like x; 3 has 4n bytes.
std::string range_error(const std::string& steps, std::string_view guards = "") {
  const Manifest manifest =
      read_manifest(R"({"targets": ["cpu"], "weights": [{"name": "w", "dtype": "float32", "sizes": [4]}]})");
  std::string text = concat(
      "{'target': 'cpu', 'kernels': [{'name': 'k', 'binary': 'b', 'params': ['ptr', 'i32']}], 'entries': [{",
      "'name': 'forward', 'inputs': ['x'], 'variants': [{",
      "'symbols': [{'name': 'n', 'min': 1, 'max': 100, 'source': {'kind': 'size', 'input': 0, 'axis': 0}}],",
      "'exprs': [['int', 0], ['int', 1], ['int', 4], ['symbol', 0], ['mul', 2, 3], ['int', -1], ['int', 2147483648],",
      "['int', 9223372036854775807], ['lt', 2, 3], ['int', 16]], 'guards': [", guards, "],",
      "'inputs': [{'kind': 'tensor', 'dtype': 'float32', 'sizes': [3], 'strides': [1]}],",
      "'outputs': [{'kind': 'tensor', 'dtype': 'float32', 'sizes': [3]}],",
      "'buffers': [{'kind': 'input', 'index': 0}, {'kind': 'weight', 'index': 0}, {'kind': 'output', 'index': 0},",
      "{'kind': 'temp', 'bytes': 4}], 'steps': [", steps, "]}]}]}");
  std::ranges::replace(text, '\'', '"');
  const Plan plan = read_plan(text, manifest);
  try {
    verify_ranges(plan, manifest);
  } catch (const Error& error) {
    EXPECT_EQ(error.fault(), Fault::package);
    return error.what();
  }
  return "";
}

enum Named : std::uint16_t { kZero, kOne, kFour, kN, kFourN, kMinusOne, kPastInt32, kHuge, kNOverFour, kSixteen };

std::string at(int buffer, Named offset, const char* access, const std::string& more = "") {
  return concat("{'buffer': ", buffer, ", 'offset': ", offset, ", 'access': '", access, "'", more, "}");
}

std::string copying(int from, Named offset, int to, Named bytes) {
  return concat("{'op': 'copy', 'name': 'c', 'bytes': ", bytes, ", 'operands': [", at(from, offset, "r"), ",",
                at(to, kZero, "w"), "]}");
}

std::string launching(const std::string& operand, Named value = kN, Named grid = kOne) {
  return concat("{'op': 'launch', 'operands': [", operand, "], 'alternatives': [{'kernel': 0, 'grid': [", grid,
                ", 1, 1], 'args': [{'operand': 0}, {'value': ", value, "}]}]}");
}

std::string viewing(Named size, Named stride) {
  return concat(", 'region': {'item': 4, 'sizes': [", size, "], 'strides': [", stride, "]}");
}

TEST(Ranges, BytesMustLieInsideEachKindOfBuffer) {
  EXPECT_EQ(range_error(copying(0, kZero, 2, kFourN) + "," + copying(1, kZero, 3, kSixteen)), "");
  EXPECT_EQ(range_error(copying(0, kOne, 2, kFourN)),
            "entry 'forward', variant 0, step 'c': expected 64 bytes at offset 1 to lie inside buffer 0, which has 64");
  EXPECT_NE(range_error(copying(1, kFour, 3, kSixteen)), "");
  EXPECT_NE(range_error(copying(2, kFourN, 3, kOne)), "");
  EXPECT_NE(range_error(copying(3, kMinusOne, 2, kOne)), "");
  EXPECT_NE(range_error(copying(3, kZero, 2, kMinusOne)), "");
  EXPECT_NE(range_error(copying(3, kHuge, 2, kHuge)), "");
  EXPECT_EQ(range_error(copying(3, kHuge, 2, kZero)), "");
}

TEST(Ranges, ViewsPointersAndArgumentsAreChecked) {
  EXPECT_EQ(range_error(launching(at(0, kZero, "r", viewing(kN, kOne)))), "");
  EXPECT_NE(range_error(launching(at(0, kFour, "r", viewing(kN, kOne)))), "");
  EXPECT_NE(range_error(launching(at(1, kZero, "r", viewing(kFour, kMinusOne)))), "");
  EXPECT_NE(range_error(launching(at(1, kZero, "r", viewing(kHuge, kHuge)))), "");
  EXPECT_NE(range_error(launching(at(0, kPastInt32, "r"))), "");
  EXPECT_NE(range_error(launching(at(0, kMinusOne, "r"))), "");
  EXPECT_NE(range_error(launching(at(0, kZero, "r"), kPastInt32)).find("argument 1 to fit i32"), std::string::npos);
  EXPECT_NE(
      range_error("{'op': 'host', 'function': 'f', 'operands': [" + at(1, kZero, "r") +
                  "], 'arguments': [{'list': [{'operand': 0, 'dtype': 'int64', 'sizes': [2], 'strides': [1]}]}]}"),
      "");
  const auto product = [](Named k) {
    return concat(
        "{'op': 'launch', 'operands': [", at(1, kZero, "r"), ",", at(2, kZero, "w"),
        "], 'alternatives': [{'library': 'cublaslt', 'call': 'matmul', 'params': {'batch': 1, 'm': 1, 'n': 1,",
        "'k': ", k, ", 'dtype': 'float32', 'alpha': 1, 'beta': 0, 'a': {'operand': 0, 'strides': [0, 0, 1]},",
        "'b': {'operand': 0, 'strides': [0, 1, 1]}, 'out': {'operand': 1, 'strides': [0, 1, 1]}}}]}");
  };
  EXPECT_EQ(range_error(product(kFour)), "");
  EXPECT_NE(range_error(product(kSixteen)), "");
}

TEST(Ranges, OnlySizesThatReachAStepCount) {
  const std::string fits_when_small = copying(1, kZero, 2, kFourN);
  const std::string large = concat("'condition': ", kNOverFour);
  EXPECT_EQ(range_error(fits_when_small), "");
  EXPECT_NE(range_error(fits_when_small, "{" + large + "}"), "");
  EXPECT_NE(range_error("{'op': 'assert', " + large + "}," + fits_when_small), "");
  EXPECT_NE(range_error("{'op': 'branch', " + large + ", 'then': [" + fits_when_small + "], 'else': []}"), "");
  EXPECT_EQ(range_error("{'op': 'branch', " + large + ", 'then': [], 'else': [" + fits_when_small + "]}"), "");
  EXPECT_EQ(range_error(launching(at(0, kHuge, "r"), kHuge, kZero)), "");
}

} // namespace
} // namespace ingot
