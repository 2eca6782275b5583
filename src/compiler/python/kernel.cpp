#include "compiler/python/kernel.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "base/error.hpp"
#include "compiler/codegen/kernel.hpp"
#include "compiler/ir/body.hpp"
#include "compiler/ir/heavy.hpp"

namespace nb = nanobind;

namespace ingot::compiler {
namespace {

nb::object placement_of(const std::optional<Placement>& found) {
  return found ? nb::object(nb::make_tuple(found->pointer, found->offset, found->strides)) : nb::none();
}

nb::object operand_of(const Heavy::Operand& operand) {
  return nb::make_tuple(name_of(operand.dtype), operand.shape, placement_of(operand.placement));
}

void bind_heavy(nb::module_& module) {
  nb::class_<Heavy>(module, "Heavy")
      .def_ro("loads_tiles", &Heavy::loads_tiles)
      .def_ro("distance", &Heavy::distance)
      .def_ro("word_bytes", &Heavy::word_bytes)
      .def_ro("loads_right", &Heavy::loads_right)
      .def_ro("rounds", &Heavy::rounds)
      .def_ro("sums_runs", &Heavy::sums_runs)
      .def_prop_ro("masks_rows", [](const Heavy& heavy) { return (heavy.mask_varies & 1U << kRow) != 0; })
      .def_prop_ro("masks_keys", [](const Heavy& heavy) { return (heavy.mask_varies & 1U << kKey) != 0; })
      .def_prop_ro("second", [](const Heavy& heavy) { return heavy.second ? operand_of(*heavy.second) : nb::none(); })
      .def_prop_ro("op", [](const Heavy& heavy) { return info_of(heavy.node.op).name; })
      .def_prop_ro("shape", [](const Heavy& heavy) { return heavy.node.shape; })
      .def_prop_ro("exact", [](const Heavy& heavy) { return heavy.node.exact; })
      .def_prop_ro("windows", [](const Heavy& heavy) { return heavy.node.axes; })
      .def_prop_ro("transposed", [](const Heavy& heavy) { return heavy.node.number != 0; })
      .def_prop_ro("rescored", [](const Heavy& heavy) { return is_rescored(heavy.node); })
      .def_prop_ro("diagonal", [](const Heavy& heavy) { return heavy.node.at; })
      .def_prop_ro("scale", [](const Heavy& heavy) { return scale_of(heavy.node); })
      .def_prop_ro("result", [](const Heavy& heavy) { return placement_of(heavy.result); })
      .def_prop_ro("operands",
                   [](const Heavy& heavy) {
                     nb::list found;
                     for (const Heavy::Operand& operand : heavy.operands) {
                       found.append(operand_of(operand));
                     }
                     return found;
                   })
      .def_prop_ro("reaches",
                   [](const Heavy& heavy) {
                     nb::list found;
                     for (const auto& [pointer, first, last] : heavy.reaches) {
                       found.append(nb::make_tuple(pointer, first, last));
                     }
                     return found;
                   })
      .def_prop_ro("library", [](const Heavy& heavy) -> nb::object {
        if (!heavy.library) {
          return nb::none();
        }
        const auto& [out, bias, added, alpha, beta, relu, is_all] = *heavy.library;
        return nb::make_tuple(placement_of(out), placement_of(bias), placement_of(added), alpha, beta, relu, is_all);
      });
}

} // namespace

void bind_kernel(nb::module_& module) {
  bind_heavy(module);
  const auto parameter = [](auto Parameters::* field) { return [=](const Kernel& k) { return k.parameters.*field; }; };
  nb::class_<Kernel>(module, "Kernel")
      .def_ro("name", &Kernel::name)
      .def_ro("line", &Kernel::line)
      .def_ro("source", &Kernel::source)
      .def_ro("has_checks", &Kernel::has_checks)
      .def_ro("heavy", &Kernel::heavy)
      .def_ro("extents", &Kernel::extents)
      .def_prop_ro("kind", [](const Kernel& kernel) { return name_of(kernel.geometry.kind); })
      .def_prop_ro("parameters", [](const Kernel& kernel) { return kernel.parameters.names(); })
      .def_prop_ro("sizes", parameter(&Parameters::sizes))
      .def_prop_ro("integers", parameter(&Parameters::integers))
      .def_prop_ro("reals", parameter(&Parameters::reals))
      .def_prop_ro("narrow_where", parameter(&Parameters::narrow_where))
      .def_prop_ro(
          "pointers",
          [](const Kernel& kernel) {
            nb::list found;
            for (const auto& [buffer, dtype, reads, writes, scatter, box, sizes] : kernel.parameters.pointers) {
              found.append(nb::make_tuple(buffer, name_of(dtype), concat(reads ? "r" : "", writes ? "w" : "")));
            }
            return found;
          })
      .def_prop_ro("boxes",
                   [](const Kernel& kernel) {
                     nb::list found;
                     for (const Parameters::Pointer& p : kernel.parameters.pointers) {
                       found.append(p.scatter ? nb::object(nb::make_tuple(p.box.offset, p.sizes, p.box.strides))
                                              : nb::none());
                     }
                     return found;
                   })
      .def("configs", [](const Kernel& kernel, std::int64_t rows, std::int64_t columns) {
        nb::list found;
        for (const Config& config : configs(kernel.geometry, rows, columns)) {
          found.append(nb::make_tuple(config.rows, config.columns, config.warps));
        }
        return found;
      });
}

} // namespace ingot::compiler
