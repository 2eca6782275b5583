#include "device/cpu/tile/program.hpp"

#include <gtest/gtest.h>

#include <numeric>
#include <random>
#include <thread>

#include "base/error.hpp"
#include "device/cpu/tile/kernel.hpp"

namespace ingot::tile {
namespace {

using Numbers = std::vector<uint64_t>;
using Bytes = std::vector<std::byte>;

// Indices into the tables that `assemble` writes.
enum : uint8_t { name, line, add, lt };
enum : uint8_t { ptr, i32, i1, ptr_tile, i32_tile, i1_tile };

void append(Numbers& to, const Numbers& list) {
  to.push_back(list.size());
  to.insert(to.end(), list.begin(), list.end());
}

Numbers body(const std::vector<Numbers>& instructions) {
  Numbers all{instructions.size()};
  for (const Numbers& instruction : instructions) {
    all.insert(all.end(), instruction.begin(), instruction.end());
  }
  return all;
}

Numbers op(Opcode opcode, const Numbers& results, const Numbers& operands, const Numbers& immediates = {},
           const Numbers& inner = {}) {
  Numbers all{static_cast<uint64_t>(opcode), line};
  for (const Numbers& list : {results, operands, immediates}) {
    append(all, list);
  }
  all.insert(all.end(), inner.begin(), inner.end());
  return all;
}

Numbers leave() { return op(Opcode::jump, {}, {}, {0}); }

/// A kernel whose parameters are two pointers and an i32.
Bytes assemble(const Numbers& code, uint64_t version = 1) {
  Numbers all{'T', 'I', 'L', 'E', version, 4};
  for (const std::string text : {"total", "total.py:7", "add", "lt"}) {
    append(all, Numbers(text.begin(), text.end()));
  }
  all.insert(all.end(), {6, 11, 0, 3, 0, 0, 0, 11, 1, 5, 3, 1, 5, 0, 1, 5});
  append(all, {ptr, ptr, i32});
  all.insert(all.end(), code.begin(), code.end());
  Bytes bytes;
  for (uint64_t number : all) {
    for (; number >= 0x80; number >>= 7) {
      bytes.push_back(static_cast<std::byte>(number | 0x80));
    }
    bytes.push_back(static_cast<std::byte>(number));
  }
  return bytes;
}

/// Adds the sum of the first n elements of x, at most 32, to *out. The parameters are out, x and n.
Bytes total() {
  return assemble(body({
      op(Opcode::iota, {i32_tile}, {}),
      op(Opcode::broadcast, {i32_tile}, {1}),
      op(Opcode::map, {i1_tile}, {1, 0}, {lt}),
      op(Opcode::broadcast, {ptr_tile}, {4}),
      op(Opcode::offset, {ptr_tile}, {0, 3}, {4}),
      op(Opcode::constant, {i32_tile}, {}, {0}),
      op(Opcode::load, {i32_tile}, {1, 3, 0}, {0}),
      op(Opcode::reduce, {i32}, {0}, {0},
         body({op(Opcode::map, {i32}, {1, 0}, {add}), op(Opcode::jump, {}, {0}, {0})})),
      op(Opcode::block, {i1}, {}, {}, body({op(Opcode::constant, {i1}, {}, {1}), op(Opcode::jump, {}, {0}, {0})})),
      op(Opcode::atomic, {i32}, {11, 0, 1}, {static_cast<uint64_t>(Atomic::add)}),
      leave(),
  }));
}

Argument pointer(std::vector<int32_t>& values) {
  const auto begin = reinterpret_cast<uintptr_t>(values.data());
  return {begin, begin, begin + values.size() * sizeof(int32_t)};
}

int32_t run(const Program& program, std::array<int64_t, 3> grid, size_t size, uint64_t n) {
  std::vector<int32_t> out(1);
  std::vector<int32_t> x(size);
  std::iota(x.begin(), x.end(), 1);
  program.run(grid, std::array{pointer(out), pointer(x), Argument{n}});
  return out[0];
}

template <class Action> std::string error_of(Fault fault, const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    EXPECT_EQ(error.fault(), fault) << error.what();
    return error.what();
  }
  return "no error";
}

void expect_refused(const Bytes& binary, const char* reason) {
  EXPECT_PRED_FORMAT2(testing::IsSubstring, reason, error_of(Fault::package, [&] { Program::parse(binary); }));
}

TEST(TileProgram, RunsEveryProgramOfItsGrid) {
  const Program program = Program::parse(total());
  EXPECT_EQ(program.name(), "total");
  EXPECT_EQ(program.params(), (std::vector<std::string>{"ptr", "ptr", "i32"}));
  for (const int32_t n : {0, 1, 17, 32}) {
    EXPECT_EQ(run(program, {50, 7, 3}, n, n), 50 * 7 * 3 * n * (n + 1) / 2);
  }
  EXPECT_EQ(run(program, {4, 0, 1}, 3, 3), 0);
}

TEST(TileProgram, ServesSeveralCallers) {
  const Program program = Program::parse(total());
  std::vector<std::jthread> callers;
  for (int32_t n = 1; n <= 4; ++n) {
    callers.emplace_back([&, n] {
      for (int call = 0; call < 20; ++call) {
        EXPECT_EQ(run(program, {1000, 1, 1}, n, n), 500 * n * (n + 1));
      }
    });
  }
}

TEST(TileProgram, NamesAFaultAndStillRuns) {
  const Program program = Program::parse(total());
  EXPECT_EQ(error_of(Fault::device, [&] { run(program, {1, 1, 1}, 31, 32); }),
            "kernel total, program (0, 0, 0): load out of bounds at total.py:7: 4 bytes at offset 124 of argument 1, "
            "which reaches from offset 0 to 124");
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "expected 3 arguments, got 0",
                      error_of(Fault::argument, [&] { program.run({1, 1, 1}, {}); }));
  EXPECT_EQ(run(program, {1, 1, 1}, 3, 3), 6);
}

TEST(TileProgram, RefusesWhatBreaksARule) {
  expect_refused(assemble(body({leave()}), 2), "version from 1 to 1, found 2");
  expect_refused(assemble(body({})), "a body is empty");
  expect_refused(assemble(body({op(Opcode::iota, {i32_tile}, {})})), "a jump or a loop at the end");
  expect_refused(assemble(body({op(Opcode::jump, {}, {}, {1})})), "a target that encloses it");
  expect_refused(assemble(body({op(Opcode::jump, {}, {0}, {0})})), "the types of its target");
  expect_refused(assemble(body({op(Opcode::reshape, {i32}, {3}), leave()})), "a value below 3");
  expect_refused(assemble(body({op(Opcode::reshape, {i32_tile}, {0}), leave()})), "as many elements");
  expect_refused(assemble(body({op(Opcode::map, {i32}, {0, 0}, {name}), leave()})), "a function that this runtime has");
  expect_refused(assemble(body({op(Opcode::map, {i32}, {0, 1}, {add}), leave()})), "operands of one type");
  expect_refused(assemble(body({op(Opcode::constant, {ptr}, {}, {64}), leave()})), "a number");
  Numbers deep = body({leave()});
  for (int depth = 0; depth < 200; ++depth) {
    deep = body({op(Opcode::block, {}, {}, {}, deep), leave()});
  }
  expect_refused(assemble(deep), "nests more than");
}

TEST(TileProgram, RefusesEveryTruncationAndTrailingBytes) {
  Bytes binary = total();
  binary.emplace_back();
  expect_refused(binary, "after its end");
  binary.pop_back();
  while (!binary.empty()) {
    binary.pop_back();
    expect_refused(binary, "reading a tile program");
  }
}

// Whatever passes the verifier must be safe to run, which the sanitizers check.
TEST(TileProgram, ADamagedProgramIsRefusedOrStaysInBounds) {
  const Bytes intact = total();
  std::mt19937 random(1);
  int ran = 0;
  for (int trial = 0; trial < 20'000; ++trial) {
    Bytes binary = intact;
    for (int changes = 1 + trial % 2; changes > 0; --changes) {
      binary[random() % binary.size()] = static_cast<std::byte>(random() % (trial % 8 == 0 ? 256 : 12));
    }
    try {
      run(Program::parse(binary), {2, 1, 1}, 20, 20);
      ++ran;
    } catch (const Error& error) {
      ASSERT_NE(error.fault(), Fault::internal) << error.what();
    }
  }
  EXPECT_GT(ran, 0);
}

} // namespace
} // namespace ingot::tile
