#include "device/cpu/tile/program.hpp"

#include <algorithm>
#include <limits>

#include "base/error.hpp"
#include "device/cpu/tile/lower/lowering.hpp"

namespace ingot::tile {

Program::Program(std::shared_ptr<const Executable> executable) : executable_(std::move(executable)) {}

Program Program::parse(std::span<const std::byte> binary) {
  Kernel kernel = read(binary);
  verify(kernel);
  return Program(std::make_shared<const Executable>(Lowering::lower(std::move(kernel))));
}

const std::string& Program::name() const { return executable_->strings.front(); }

const std::vector<std::string>& Program::params() const { return executable_->params; }

void Program::run(std::array<int64_t, 3> grid, std::span<const Argument> arguments) const {
  if (arguments.size() != params().size()) {
    fail(Fault::argument, "launching kernel ", name(), ": expected ", params().size(), " arguments, got ",
         arguments.size());
  }
  constexpr std::array<int64_t, 3> limit{std::numeric_limits<int32_t>::max(), 65535, 65535};
  std::array<int32_t, 3> sizes{};
  for (size_t axis = 0; axis < grid.size(); ++axis) {
    if (grid[axis] < 0 || grid[axis] > limit[axis]) {
      fail(Fault::argument, "launching kernel ", name(), ": expected a size from 0 to ", limit[axis], " on axis ", axis,
           " of the grid, got ", grid[axis]);
    }
    sizes[axis] = static_cast<int32_t>(grid[axis]);
  }
  if (std::ranges::count(sizes, 0) == 0) {
    launch(*executable_, sizes, arguments);
  }
}

} // namespace ingot::tile
