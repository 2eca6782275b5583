#include <gtest/gtest.h>

#include "base/error.hpp"
#include "plan/read.hpp"

namespace ingot {
namespace {

constexpr std::string_view kManifest = R"({"producer": {"ingot": "0.1.0"}, "targets": ["cpu"], "later": 1,
  "weights": [{"name": "w", "aliases": ["tied"], "dtype": "float32", "sizes": [2, 1, 3], "strides": [1, 99, 2]},
              {"name": "cache", "dtype": "int64", "sizes": [4], "state": true},
              {"name": "folded", "dtype": "float32", "sizes": [4], "derived": true}],
  "unused_weights": ["spare"], "weights_file": "w.safetensors"})";

// Every kind of step and argument. Expressions: 0 is 0, 1 is 1, 2 is n, 3 is scale, 4 is count, 5 is inner, 6 is more.
constexpr std::string_view kPlan = R"({"target": "cpu",
  "kernels": [{"name": "k", "binary": "b", "params": ["ptr", "ptr", "i32", "f32", "tensormap"], "threads": 128}],
  "prepare": {"exprs": [["int", 0], ["int", 16]], "buffers": [{"kind": "weight", "index": 2}],
    "steps": [{"op": "fill", "name": "fold", "operands": [{"buffer": 0, "offset": 0, "access": "rw"}], "bytes": 1,
               "value": 0}]},
  "entries": [{"name": "forward", "inputs": ["x", "scale"], "signature": {"parameters": []}, "variants": [{
    "symbols": [{"name": "n", "min": 1, "max": 8, "source": {"kind": "size", "input": 0, "axis": 0, "scale": 2}},
                {"name": "scale", "float": true, "max": "inf", "source": {"kind": "scalar", "input": 1}},
                {"name": "count", "source": {"kind": "read"}}, {"name": "inner", "source": {"kind": "read"}},
                {"name": "more", "source": {"kind": "read"}}],
    "exprs": [["int", 0], ["int", 1], ["symbol", 0], ["symbol", 1], ["symbol", 2], ["symbol", 3], ["symbol", 4],
              ["add", 2, 4], ["float", "nan"], ["lt", 0, 2]],
    "guards": [{"condition": 9, "text": "0 < n"}],
    "inputs": [{"kind": "tensor", "dtype": "float32", "sizes": [2], "strides": [1], "alignment": 16}, {"kind": "float"}],
    "buffers": [{"kind": "input", "index": 0}, {"kind": "weight", "index": 0}, {"kind": "weight", "index": 1},
                {"kind": "output", "index": 0}, {"kind": "temp", "bytes": 2}, {"kind": "weight", "index": 2}],
    "outputs": [{"kind": "tensor", "dtype": "bool", "sizes": [7]}, {"kind": "int", "value": 4}],
    "result": {"tuple": [0, 1]},
    "steps": [
      {"op": "launch", "name": "first", "operands": [
        {"buffer": 1, "offset": 0, "access": "r", "region": {"item": 4, "sizes": [2, 1], "strides": [1, 1]}},
        {"buffer": 0, "offset": 0, "access": "rw"}], "alternatives": [
        {"when": 9, "library": "cublaslt", "call": "matmul", "params": {"batch": 1, "m": 2, "n": 2, "k": 2,
         "dtype": "float32", "alpha": 1, "beta": 0.0, "a": {"operand": 0, "strides": [0, 2, 1]},
         "b": {"operand": 0, "strides": [0, 2, 1]}, "out": {"operand": 1, "strides": [0, 2, 1]}, "activation": "relu"}},
        {"kernel": 0, "grid": [2, 1, 1], "args": [{"operand": 1}, null, {"value": 2}, {"value": 3},
         {"operand": 0, "sizes": [2], "strides": [1], "box": [64], "item": 4, "type": 7, "swizzle": 0}]}]},
      {"op": "read", "operands": [{"buffer": 2, "offset": 0, "access": "r"}], "dtype": "int64", "symbols": [2]},
      {"op": "assert", "condition": 7, "text": "n + count"},
      {"op": "branch", "condition": 4, "then": [
        {"op": "read", "operands": [{"buffer": 4, "offset": 0, "access": "r"}], "dtype": "int32", "symbols": [3]},
        {"op": "fill", "operands": [{"buffer": 2, "offset": 0, "access": "w"}], "bytes": 5, "value": 255}],
       "else": [{"op": "assert", "name": "otherwise", "condition": 1}]},
      {"op": "loop", "test": [
        {"op": "read", "operands": [{"buffer": 4, "offset": 0, "access": "r"}], "dtype": "bool", "symbols": [4]}],
       "condition": 6, "body": [{"op": "copy", "bytes": 6, "operands": [
        {"buffer": 5, "offset": 0, "access": "r"}, {"buffer": 4, "offset": 0, "access": "w"}]}]},
      {"op": "host", "function": "f", "results": 1, "operands": [{"buffer": 3, "offset": 0, "access": "w"}],
       "arguments": [null, {"list": [{"int": 2}, {"float": 3}, {"bool": 9}, {"string": "s"}]},
                     {"operand": 0, "dtype": "bool", "sizes": [7], "strides": [1]}]}]}]}]})";

/// Replacing the first `from` by `to` must give an error with `message` in it.
struct Damage {
  std::string_view from;
  std::string_view to;
  std::string_view message;
};

Plan read(std::string_view plan) { return read_plan(plan, read_manifest(kManifest)); }

template <class Read> std::string refusal(Read read, const std::string& text) {
  try {
    read(text);
  } catch (const Error& error) {
    EXPECT_EQ(error.fault(), Fault::package) << error.what();
    return error.what();
  }
  return "";
}

template <class Read> void expect_refused(Read read, std::string_view sound, std::initializer_list<Damage> damages) {
  for (const Damage& damage : damages) {
    std::string text(sound);
    ASSERT_NE(text.find(damage.from), std::string::npos) << damage.from;
    const std::string message = refusal(read, text.replace(text.find(damage.from), damage.from.size(), damage.to));
    EXPECT_NE(message.find(damage.message), std::string::npos) << damage.to << " gave: " << message;
  }
}

TEST(Manifest, IsReadWhole) {
  const Manifest manifest = read_manifest(kManifest);
  ASSERT_EQ(manifest.weights.size(), 3U);
  EXPECT_EQ(manifest.weights[0].strides, (std::vector<std::int64_t>{1, 3, 2}));
  EXPECT_FALSE(manifest.weights[0].row_major);
  EXPECT_EQ(manifest.weights[0].bytes, 24);
  EXPECT_TRUE(manifest.weights[1].state && manifest.weights[1].row_major);
  EXPECT_EQ(manifest.weights_file, "w.safetensors");
}

TEST(Manifest, RefusesDamage) {
  expect_refused(read_manifest, kManifest,
                 {{R"(["cpu"])", "[]", "manifest.targets: expected at least 1"},
                  {R"(["tied"])", R"(["cache"])", "'cache' is listed twice"},
                  {"[1, 99, 2]", "[1, 1, 3]", "expected a dense layout"},
                  {"[1, 99, 2]", "[1, 2]", "expected 3 element(s), got 2"},
                  {"[4]", "[-4]", "manifest.weights[1].sizes[0]: expected an integer from 0"},
                  {"[4]", "[4611686018427387904, 0, 4]", "overflow"},
                  {"[4]", "[18446744073709551615]", "expected an integer from 0"},
                  {"int64", "int4", "unknown dtype 'int4'"},
                  {R"("derived": true)", R"("derived": true, "state": true)", "neither state nor external"},
                  {"w.safetensors", "../w.safetensors", "no directory"},
                  {R"("name": "w")", R"("name": "w\u0000x")", "expected a name"}});
}

TEST(Plan, IsReadWhole) {
  const Plan plan = read(kPlan);
  const Variant& variant = plan.entries.at(0).variants.at(0);
  EXPECT_EQ(variant.result, R"({"tuple":[0,1]})");
  EXPECT_EQ(variant.symbols[0].scale, 2);
  EXPECT_TRUE(variant.inputs[0].written);
  const auto& alternatives = std::get<LaunchStep>(variant.steps[0].action).alternatives;
  EXPECT_EQ(std::get<MatmulCall>(alternatives[0].call).activation, Activation::relu);
  const auto& launch = std::get<KernelLaunch>(alternatives[1].call);
  EXPECT_EQ(launch.args[1].kind, KernelArg::Kind::null);
  EXPECT_EQ(launch.tensor_maps.at(launch.args[4].index).box, std::vector<std::uint32_t>{64});
  EXPECT_EQ(std::get<HostStep>(variant.steps[5].action).arguments[1].items[3].text, "s");
  int steps = 0;
  for_each_step(variant.steps, [&](const Step& /*step*/) { ++steps; });
  EXPECT_EQ(steps, 11);
}

TEST(Plan, RefusesWhatItDoesNotKnow) {
  expect_refused(read, kPlan,
                 {{R"("op": "assert")", R"("op": "all_reduce")", "steps[2].op: unknown step 'all_reduce'"},
                  {R"(["add",)", R"(["gcd",)", "unknown expression 'gcd'"},
                  {R"("i32")", R"("i128")", "unknown parameter type"},
                  {"cublaslt", "cudnn", "unknown library"},
                  {"relu", "gelu", "unknown activation"},
                  {R"({"string": "s"})", R"({"bytes": "s"})", "unknown kind of argument"},
                  {R"("kind": "temp")", R"("kind": "peer")", "unknown kind of buffer"},
                  {R"("kind": "read")", R"("kind": "clock")", "unknown symbol source"}});
}

TEST(Plan, RefusesIndicesOutOfRange) {
  expect_refused(read, kPlan,
                 {{R"(["add", 2, 4])", R"(["add", 2, 7])", "does not come before it"},
                  {R"(["symbol", 4])", R"(["symbol", 5])", "there is no symbol 5"},
                  {R"("kernel": 0)", R"("kernel": 1)", "there is no kernel 1"},
                  {R"("buffer": 5)", R"("buffer": 6)", "there is no buffer 6"},
                  {R"({"operand": 1})", R"({"operand": 2})", "there is no operand 2"},
                  {"[2, 1, 1]", "[2, 1, 10]", "there is no expression 10"},
                  {R"("axis": 0)", R"("axis": 1)", "which has 1 axes"},
                  {R"("input": 1})", R"("input": 2})", "but there are 2"},
                  {R"("input", "index": 0)", R"("input", "index": 1)", "no such tensor"},
                  {R"("output", "index": 0)", R"("output", "index": 1)", "no such tensor"},
                  {R"("weight", "index": 0)", R"("weight", "index": 3)", "no such tensor"},
                  {R"("weight", "index": 0)", R"("weight", "index": 1)", "has two buffers"},
                  {R"("results": 1)", R"("results": 4)", "expected an integer from 0 to 3"}});
}

TEST(Plan, RefusesWrongTypesAndCounts) {
  expect_refused(read, kPlan,
                 {{R"({"value": 2})", R"({"value": 3})", "expression 3 is a float"},
                  {R"(["add", 2, 4])", R"(["bitand", 2, 3])", "expected an integer operand"},
                  {R"(["add", 2, 4])", R"(["add", 2])", "takes 2 operand(s), got 1"},
                  {R"(null, {"value": 2})", R"({"value": 2})", "expected 5 element(s), got 4"},
                  {R"({"value": 2})", R"({"operand": 0})", "the field 'value' is missing"},
                  {R"(["x", "scale"])", R"(["x"])", "expected the entry's 1 input(s), got 2"},
                  {R"({"kind": "float"})", R"({"kind": "int"})", "whose kind is int"},
                  {R"("dtype": "int32")", R"("dtype": "float32")", "cannot be read from float32"},
                  {R"("symbols": [2])", R"("symbols": [0])", "the symbol 'n' cannot be read"},
                  {R"("alignment": 16)", R"("alignment": 24)", "a power of two"},
                  {R"("scale": 2)", R"("scale": 0)", "expected an integer from 1"},
                  {R"("min": 1)", R"("min": 9)", "range of 'n' is empty"},
                  {R"("value": 255)", R"("value": 256)", "from 0 to 255"},
                  {R"("beta": 0.0)", R"("beta": 1.0)", "there is no c"},
                  {R"("results": 1)", R"("results": 2)", "each result must be a tensor"}});
}

TEST(Plan, RefusesForbiddenWrites) {
  expect_refused(read, kPlan,
                 {{R"("access": "r", "region")", R"("access": "rw", "region")", "'w', which is not state"},
                  {R"("weight", "index": 2}],)", R"("weight", "index": 1}],)", "'cache', which is not derived"},
                  {R"("prepare")", R"("ignored")", "'folded', which nothing computes"},
                  {R"("out": {"operand": 1)", R"("out": {"operand": 0)", "operand 0 is written"},
                  {R"("access": "w"}], "bytes": 5)", R"("access": "r"}], "bytes": 5)", "a 'fill' step takes 1"}});
}

TEST(Plan, RefusesASymbolWhereItHasNoValue) {
  expect_refused(
      read, kPlan,
      {{R"("condition": 9)", R"("condition": 7)", "'n + count' is used by an input or a guard"},
       {"[2, 1, 1]", "[4, 1, 1]", "'count' is used by first"},
       {R"({"buffer": 0, "offset": 0, "access": "rw"}], "alt)", R"({"buffer": 3, "offset": 0, "access": "rw"}], "alt)",
        "'n + count' is used by first"},
       {R"("otherwise", "condition": 1)", R"("otherwise", "condition": 5)", "'inner' is used by otherwise"},
       {R"("int", "value": 4)", R"("int", "value": 5)", "'inner' is used by an output"},
       {R"({"int": 2})", R"({"int": 6})", "'more' is used by"},
       {R"("temp", "bytes": 2)", R"("temp", "bytes": 5)", "'inner' is used by"},
       {R"({"op": "assert", "condition": 7)", R"({"op": "turn", "symbols": [3], "condition": 7)", "inside a loop"},
       {R"("symbols": [3])", R"("symbols": [2])", "'count' is read twice"}});
}

TEST(Plan, AVariantHasAtMostOnePhase) {
  constexpr std::string_view kPhased = R"({"target": "cpu", "kernels": [], "entries": [{"name": "f", "inputs": [],
    "variants": [{"steps": [], "symbols": [{"name": "phase", "source": {"kind": "phase", "value": 2, "next": 5}}]}]}]})";
  const StatePhase phase = read(kPhased).entries[0].variants[0].phase.value_or(StatePhase{});
  EXPECT_EQ(std::pair(phase.value, phase.next), std::pair(2U, 5U));
  EXPECT_FALSE(read(kPlan).entries[0].variants[0].phase);
  expect_refused(
      read, kPhased,
      {{"5}}", R"(5}}, {"name": "again", "source": {"kind": "phase", "value": 0, "next": 0}})", "at most one"},
       {R"("entries")",
        R"("prepare": {"steps": [], "symbols": [{"name": "p", "source": {"kind": "phase"}}]}, "entries")",
        "'prepare' can have no phase"},
       {R"("next": 5)", R"("next": -1)", "next"},
       {R"("source")", R"("float": true, "source")", "a phase is no float"}});
}

std::string nested_branches(int depth) {
  std::string steps = "[]";
  for (int i = 0; i < depth; ++i) {
    steps = concat(R"([{"op": "branch", "condition": 0, "else": [], "then": )", steps, "}]");
  }
  return concat(R"({"target": "cpu", "kernels": [], "entries": [{"name": "f", "inputs": [], "variants": [)",
                R"({"exprs": [["int", 1]], "steps": )", steps, "}]}]}");
}

TEST(Plan, BoundsNesting) {
  EXPECT_EQ(refusal(read, nested_branches(32)), "");
  EXPECT_NE(refusal(read, nested_branches(33)).find("nested more than 32"), std::string::npos);
  EXPECT_NE(refusal(read, std::string(1'000'000, '[')).find("nested more than 256"), std::string::npos);
}

// Whatever a changed digit makes of the plan, the reader accepts it or reports a package error.
TEST(Plan, SurvivesEveryChangedDigitAndTruncation) {
  int refused = 0;
  for (std::size_t at = 0; at < kPlan.size(); ++at) {
    if (kPlan[at] >= '0' && kPlan[at] <= '9') {
      for (const char* other : {"5", "99", "-1", "1e99", "null", "[]"}) {
        refused += refusal(read, std::string(kPlan).replace(at, 1, other)).empty() ? 0 : 1;
      }
      EXPECT_NE(refusal(read, std::string(kPlan.substr(0, at))), "");
    }
  }
  EXPECT_GT(refused, 500);
}

} // namespace
} // namespace ingot
