#include <cstdlib>
#include <new>

#include "runtime/fixture.hpp"

namespace {
thread_local std::size_t allocations = 0;
}

void* operator new(std::size_t bytes) {
  ++allocations;
  if (void* data = std::malloc(std::max<std::size_t>(bytes, 1))) {
    return data;
  }
  throw std::bad_alloc();
}
void* operator new(std::size_t bytes, const std::nothrow_t& /*tag*/) noexcept { return std::malloc(bytes); }
void operator delete(void* data) noexcept { std::free(data); }
void operator delete(void* data, std::size_t /*bytes*/) noexcept { std::free(data); }

namespace ingot::test {
namespace {

TEST(Allocation, AWarmCallMakesNoneEvenAtANewSize) {
  VariantBuilder v;
  const E n = v.size("n", 0, 0);
  const Ref middle = v.temp(n);
  v.add(v.copy(middle, v.input({n}), n * 4));
  v.add(v.copy(v.output({n}), middle, n * 4));
  PackageBuilder package;
  package.entry("forward", {v});
  const Model model(package.write({"cpu"}));
  Tensor all(host, Ints(100));
  const std::array inputs{all.view(0, {90}, {1}), all.view(4, {7}, {1}), all.view(8, {55}, {1})};
  Results results;
  const std::size_t cold = allocations;
  model.call(0, {&inputs[0], 1}, results);
  const std::size_t warm = allocations;
  for (const ingot_value& input : inputs) {
    model.call(0, {&input, 1}, results);
  }
  EXPECT_EQ(allocations, warm);
  EXPECT_GT(warm, cold);
}

} // namespace
} // namespace ingot::test
