#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <bit>

#include "base/error.hpp"
#include "device/cpu/tile/program.hpp"
#include "device/cpu/tile/routines/narrow_float.hpp"
#include "python/bindings.hpp"
#include "python/signals.hpp"

namespace nb = nanobind;

namespace ingot::python {
namespace {

uint64_t float_bits(const std::string& type, double value) {
  const auto single = static_cast<float>(value);
  if (type == "f16") {
    return tile::Float16::encode(single);
  }
  if (type == "bf16") {
    return tile::BFloat16::encode(single);
  }
  return type == "f32" ? std::bit_cast<uint32_t>(single) : std::bit_cast<uint64_t>(value);
}

/// The format's integers have no sign, so a value fits if it does either way.
bool integer_bits(const std::string& type, nb::handle value, uint64_t& bits) {
  const int width = std::stoi(type.substr(1));
  if (int64_t number = 0; nb::try_cast(value, number) && number < 0) {
    bits = static_cast<uint64_t>(number);
    return number >> (width - 1) == -1;
  }
  return nb::try_cast(value, bits) && bits >> (width - 1) <= 1;
}

tile::Argument argument(const tile::Program& program, size_t index, nb::handle value) {
  const std::string& type = program.params()[index];
  if (type == "ptr") {
    if (std::array<uintptr_t, 3> range{}; nb::try_cast(value, range)) {
      return {range[0], range[1], range[2]};
    }
    // A bare address, such as the null pointer, can be computed with but not followed.
    if (uint64_t address = 0; nb::try_cast(value, address)) {
      return {address};
    }
  } else if (type[0] == 'i') {
    if (uint64_t bits = 0; integer_bits(type, value, bits)) {
      return {bits};
    }
  } else if (double number = 0; nb::try_cast(value, number)) {
    return {float_bits(type, number)};
  }
  fail(Fault::argument, "launching kernel ", program.name(), ": expected ", type, " for argument ", index, ", got ",
       nb::repr(value).c_str());
}

void run(const tile::Program& program, std::array<int64_t, 3> grid, const nb::list& values) {
  std::vector<tile::Argument> arguments(values.size());
  // With a wrong count, `run` has the error to give.
  for (size_t index = 0; arguments.size() == program.params().size() && index < arguments.size(); ++index) {
    arguments[index] = argument(program, index, values[index]);
  }
  unlocked([&] { program.run(grid, arguments); });
}

} // namespace

void bind_tile(nb::module_& module) {
  nb::class_<tile::Program>(module, "TileProgram")
      .def(
          "__init__",
          [](tile::Program* self, const nb::bytes& binary) {
            new (self)
                tile::Program(tile::Program::parse({static_cast<const std::byte*>(binary.data()), binary.size()}));
          },
          nb::arg("binary"))
      .def_prop_ro("name", &tile::Program::name)
      .def_prop_ro("params", &tile::Program::params)
      .def("run", &run, nb::arg("grid"), nb::arg("args"));
}

} // namespace ingot::python
