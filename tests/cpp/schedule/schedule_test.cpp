#include "schedule/schedule.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <set>

#include "base/error.hpp"
#include "schedule/layout.hpp"

namespace ingot::schedule {
namespace {

/// A variant of temporaries with two sizes, n and m. A step is only its operands.
struct Sketch {
  Variant variant;
  ExprId n;
  ExprId m;

  explicit Sketch(std::size_t buffers) {
    variant.symbols = {{.name = "n", .min = 0}, {.name = "m", .min = 0}};
    n = variant.exprs.add_symbol(0, false);
    m = variant.exprs.add_symbol(1, false);
    variant.buffers.resize(buffers, {Buffer::Kind::temp, 0, number(0)});
  }

  ExprId number(std::int64_t value) { return variant.exprs.add_integer(value); }
  ExprId apply(ExprOp op, ExprId a, ExprId b) { return variant.exprs.add(op, std::array{a, b}); }
  ExprId times(ExprId a, std::int64_t b) { return apply(ExprOp::mul, a, number(b)); }
  Step step(const std::vector<std::uint32_t>& reads, std::uint32_t write) {
    Step result{.operands = {{write, number(0), Access::write}}};
    for (const std::uint32_t buffer : reads) {
      result.operands.push_back({buffer, number(0), Access::read});
    }
    return result;
  }
  void add(const std::vector<std::uint32_t>& reads, std::uint32_t write) {
    variant.steps.push_back(step(reads, write));
  }
  void write_region(ExprId offset, std::vector<ExprId> sizes, std::vector<ExprId> strides) {
    variant.steps.push_back(
        {.operands = {{0, times(offset, 2), Access::write, Region{2, std::move(sizes), std::move(strides)}}}});
  }
};

std::size_t edge_count(const Dag& dag) {
  std::size_t count = 0;
  for (std::uint32_t node = 0; node < dag.size(); ++node) {
    count += dag.parents(node).size();
  }
  return count;
}

std::size_t edge_count(const Sketch& sketch) {
  return edge_count(*make_schedule(sketch.variant, false).segments[0].dag);
}

std::set<std::int64_t> bytes_of(const Operand& operand, const Values& values) {
  std::set<std::int64_t> bytes;
  const Region& region = *operand.region;
  for (std::int64_t byte = 0; byte < region.item; ++byte) {
    bytes.insert(values.integer(operand.offset) + byte);
  }
  for (std::size_t axis = 0; axis < region.sizes.size(); ++axis) {
    std::set<std::int64_t> spread;
    for (std::int64_t i = 0; i < values.integer(region.sizes[axis]); ++i) {
      for (const std::int64_t byte : bytes) {
        spread.insert(byte + (i * values.integer(region.strides[axis]) * region.item));
      }
    }
    bytes = spread;
  }
  return bytes;
}

TEST(Edges, SlicesOfAConcatenationAreIndependentAtEverySize) {
  Sketch columns(1);
  Sketch rows(1);
  Sketch middle(1);
  Sketch ragged(1);
  for (int i = 0; i < 26; ++i) {
    columns.write_region(columns.number(128 * i), {columns.n, columns.number(128)},
                         {columns.number(26 * 128), columns.number(1)});
    rows.write_region(rows.times(rows.n, 8 * i), {rows.n, rows.number(8)}, {rows.number(8), rows.number(1)});
    middle.write_region(middle.times(middle.m, 4 * i), {middle.n, middle.m, middle.number(4)},
                        {middle.times(middle.m, 26 * 4), middle.number(4), middle.number(1)});
  }
  const ExprId width = ragged.apply(ExprOp::add, ragged.n, ragged.m);
  ragged.write_region(ragged.number(0), {ragged.number(5), ragged.n}, {width, ragged.number(1)});
  ragged.write_region(ragged.n, {ragged.number(5), ragged.m}, {width, ragged.number(1)});
  for (Sketch* sketch : {&columns, &rows, &middle, &ragged}) {
    EXPECT_EQ(edge_count(*sketch), 0);
    sketch->add({}, 0);
    EXPECT_EQ(edge_count(*sketch), sketch->variant.steps.size() - 1);
  }
}

TEST(Edges, RandomRegionsAreOrderedWheneverTheyShareAByte) {
  std::mt19937 engine(3);
  int independent = 0;
  for (int round = 0; round < 1500; ++round) {
    Sketch s(1);
    const auto pick = [&](int limit) -> ExprId {
      const auto small = static_cast<std::int64_t>(engine() % limit);
      switch (engine() % 10) {
      case 0:
        return s.times(s.n, small);
      case 1:
        return s.apply(ExprOp::add, s.m, s.number(small));
      case 2:
        return s.apply(engine() % 2 == 0 ? ExprOp::floordiv : ExprOp::sub, s.times(s.n, small), s.number(2));
      default:
        return s.number(small);
      }
    };
    const ExprId pitch = pick(16);
    for (int i = 0; i < 2; ++i) {
      s.write_region(pick(24), {pick(4), pick(4)},
                     {engine() % 4 == 0 ? pick(16) : pitch, engine() % 4 == 0 ? pick(3) : s.number(1)});
    }
    if (edge_count(s) != 0) {
      continue;
    }
    ++independent;
    Values values(s.variant.exprs, 2);
    for (int sizes = 0; sizes < 25; ++sizes) {
      values.set_symbol(0, sizes % 5);
      values.set_symbol(1, sizes / 5);
      values.update();
      const auto first = bytes_of(s.variant.steps[0].operands[0], values);
      for (const std::int64_t byte : bytes_of(s.variant.steps[1].operands[0], values)) {
        ASSERT_FALSE(first.contains(byte)) << round;
      }
    }
  }
  EXPECT_GT(independent, 200);
}

std::vector<Step> random_steps(Sketch& sketch, std::mt19937& engine, int count, int depth) {
  std::vector<Step> steps;
  const auto buffers = static_cast<std::uint32_t>(sketch.variant.buffers.size());
  std::uint32_t near = engine() % buffers;
  const auto buffer = [&] { return static_cast<std::uint32_t>((near + (engine() % 4)) % buffers); };
  for (int i = 0; i < count; ++i, near += engine() % 2) {
    steps.push_back(sketch.step({buffer(), buffer()}, buffer()));
    const unsigned kind = depth == 0 ? 99 : engine() % 25;
    if (kind == 0) {
      steps.back().action = HostStep{};
    } else if (kind == 1) {
      steps.back() = {.action = BranchStep{0, random_steps(sketch, engine, 3, depth - 1),
                                           random_steps(sketch, engine, 3, depth - 1)}};
    } else if (kind == 2) {
      steps.back() = {.action = LoopStep{random_steps(sketch, engine, 2, depth - 1), 0,
                                         random_steps(sketch, engine, 4, depth - 1)}};
    } else if (kind == 3) {
      steps.back().action = LaunchStep{{{std::nullopt, MatmulCall{}}}};
    }
  }
  return steps;
}

TEST(Edges, AreExactlyTheReducedConflicts) {
  std::mt19937 engine(4);
  for (int round = 0; round < 30; ++round) {
    Sketch sketch(30);
    const std::vector<Step>& steps = sketch.variant.steps = random_steps(sketch, engine, 80, 0);
    const auto dag = make_schedule(sketch.variant, false).segments[0].dag;
    std::vector<std::vector<bool>> after(steps.size(), std::vector<bool>(steps.size()));
    const auto touches = [](const Step& step, const Step& writer) {
      return std::ranges::count(step.operands, writer.operands[0].buffer, &Operand::buffer) != 0;
    };
    for (std::uint32_t to = 0; to < steps.size(); ++to) {
      for (std::uint32_t from = to; from-- > 0;) {
        bool implied = false;
        for (std::uint32_t between = from + 1; between < to; ++between) {
          implied |= after[between][from] && after[to][between];
        }
        after[to][from] = implied || touches(steps[to], steps[from]) || touches(steps[from], steps[to]);
        ASSERT_EQ(dag->reaches(from, to), after[to][from]);
        ASSERT_EQ(std::ranges::count(dag->parents(to), from), after[to][from] && !implied);
      }
    }
  }
}

TEST(Lanes, KeepTheOrderAndBoundTheWidth) {
  std::mt19937 engine(6);
  for (int round = 0; round < 100; ++round) {
    Dag dag;
    dag.add_node({});
    while (dag.size() < 14) {
      std::vector<std::uint32_t> earlier(engine() % 3);
      std::ranges::generate(earlier, [&] { return engine() % dag.size(); });
      dag.add_node(earlier);
    }
    const Dag bounded = bound_lanes(dag, 2);
    EXPECT_EQ(edge_count(bound_lanes(dag, 14)), edge_count(dag));
    for (std::uint32_t c = 0; c < dag.size(); ++c) {
      for (std::uint32_t b = 0; b < c; ++b) {
        ASSERT_TRUE(bounded.reaches(b, c) || !dag.reaches(b, c));
        for (std::uint32_t a = 0; a < b; ++a) {
          ASSERT_TRUE(bounded.reaches(a, b) || bounded.reaches(b, c) || bounded.reaches(a, c));
        }
      }
    }
  }
}

TEST(Lanes, ShareIndependentNodesEvenly) {
  Dag fan;
  while (fan.size() < 24) {
    fan.add_node({});
  }
  const Dag bounded = bound_lanes(fan, 8);
  for (std::uint32_t node = 8; node < 24; ++node) {
    EXPECT_EQ(bounded.parents(node).front() / 8, (node / 8) - 1);
  }
}

TEST(Layout, RandomPlansPassTheVerifierAndBrokenOnesDoNot) {
  std::mt19937 engine(5);
  std::array<std::int64_t, 3> totals{};
  for (int round = 0; round < 200; ++round) {
    Sketch sketch(40);
    sketch.variant.buffers[0].kind = Buffer::Kind::input;
    sketch.variant.steps = random_steps(sketch, engine, 60, round % 3);
    const Schedule schedule = make_schedule(sketch.variant, true);
    std::vector<std::int64_t> sizes(schedule.slots.size());
    std::ranges::generate(sizes, [&] { return engine() % 5000; });
    for (const Reuse reuse : {Reuse::none, Reuse::parallel, Reuse::tight}) {
      Layout layout = plan_layout(schedule, sizes, reuse);
      ASSERT_NO_THROW(verify_layout(sketch.variant, schedule, layout)) << round;
      ASSERT_TRUE(layout.holds(sizes));
      totals[static_cast<std::size_t>(reuse)] += layout.bytes;
      std::ranges::fill(layout.offsets, 0);
      ASSERT_THROW(verify_layout(sketch.variant, schedule, layout), Error);
    }
  }
  EXPECT_LT(totals[1], totals[0]);
  EXPECT_LT(totals[2], totals[1]);
}

TEST(Layout, OnlyTightReuseSerialisesBranches) {
  // Four towers, each from buffer 0 through a large temporary into a small one.
  Sketch sketch(9);
  for (std::uint32_t tower = 1; tower <= 4; ++tower) {
    sketch.add({0}, tower);
    sketch.add({tower}, tower + 4);
  }
  const Schedule schedule = make_schedule(sketch.variant, false);
  const std::vector<std::int64_t> sizes{0, 4096, 4096, 4096, 4096, 0, 0, 0, 0};
  const Layout parallel = plan_layout(schedule, sizes, Reuse::parallel);
  EXPECT_EQ(parallel.bytes, 4 * 4096);
  EXPECT_EQ(edge_count(*parallel.dags[0]), 4);
  Layout tight = plan_layout(schedule, sizes, Reuse::tight);
  EXPECT_EQ(tight.bytes, 4096);
  EXPECT_EQ(edge_count(*tight.dags[0]), 7);
  tight.dags = parallel.dags;
  EXPECT_THROW(verify_layout(sketch.variant, schedule, tight), Error);
}

TEST(Layout, EachSlotOfALongPlanTakesTheLowestGap) {
  // Host steps, so that two slots conflict exactly when their stages meet.
  constexpr std::uint32_t kSlots = 1500;
  std::mt19937 engine(6);
  Sketch sketch(kSlots);
  for (std::uint32_t slot = 1; slot < kSlots; ++slot) {
    const std::uint32_t reach = std::min(slot, engine() % 20 == 0 ? kSlots : 8);
    sketch.add({static_cast<std::uint32_t>(slot - 1 - (engine() % reach))}, slot);
    sketch.variant.steps.back().action = HostStep{};
  }
  const Schedule schedule = make_schedule(sketch.variant, false);
  std::vector<std::int64_t> sizes(kSlots);
  std::ranges::generate(sizes, [&] { return kSlotAlignment * (1 + (engine() % 6)); });
  std::vector<std::uint32_t> order(kSlots);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{}, [&](std::uint32_t slot) { return sizes[slot]; });
  std::vector<std::int64_t> expected(kSlots);
  for (std::size_t i = 0; i < kSlots; ++i) {
    const Lifetime& life = schedule.slots[order[i]];
    std::set<std::pair<std::int64_t, std::int64_t>> taken;
    for (const std::uint32_t other : std::span(order).first(i)) {
      const Lifetime& its = schedule.slots[other];
      if (its.first_stage <= life.last_stage && life.first_stage <= its.last_stage) {
        taken.emplace(expected[other], expected[other] + sizes[other]);
      }
    }
    std::int64_t& offset = expected[order[i]];
    for (const auto& [begin, end] : taken) {
      offset = begin < offset + sizes[order[i]] ? std::max(offset, end) : offset;
    }
  }
  Layout layout = plan_layout(schedule, sizes, Reuse::parallel);
  EXPECT_EQ(layout.offsets, expected);
  EXPECT_NO_THROW(verify_layout(sketch.variant, schedule, layout));
  // The slot that lives longest, and one that begins as it ends.
  const std::uint32_t longest = std::ranges::max(order, {}, [&](std::uint32_t slot) {
    return schedule.slots[slot].last_stage - schedule.slots[slot].first_stage;
  });
  const auto heir = std::ranges::find(schedule.slots, schedule.slots[longest].last_stage, &Lifetime::first_stage);
  layout.offsets[longest] = layout.offsets[heir - schedule.slots.begin()] = layout.bytes;
  layout.bytes += 6 * kSlotAlignment;
  EXPECT_THROW(verify_layout(sketch.variant, schedule, layout), Error);
}

TEST(Layout, ALongChainNeedsTwoSlots) {
  Sketch sketch(3001);
  for (std::uint32_t i = 0; i < 3000; ++i) {
    sketch.add({i}, i + 1);
  }
  const Schedule schedule = make_schedule(sketch.variant, false);
  EXPECT_EQ(schedule.segments.size(), 3);
  EXPECT_EQ(plan_layout(schedule, std::vector<std::int64_t>(3001, 1000), Reuse::parallel).bytes, 2048);
}

} // namespace
} // namespace ingot::schedule
