// Lets export's passes order steps by the runtime's own dependence analysis.

#include "schedule/edges.hpp"

#include <nanobind/stl/vector.h>

#include "python/bindings.hpp"
#include "python/exprs.hpp"

namespace nb = nanobind;

namespace ingot::python {
namespace {

std::vector<ExprId> read_expr_ids(nb::handle indices, const Exprs& exprs) {
  std::vector<ExprId> ids;
  for (const nb::handle index : indices) {
    ids.push_back(read_expr_id(index, exprs));
  }
  return ids;
}

/// From an operand's record in a plan.
Operand read_operand(const nb::dict& record, const Exprs& exprs) {
  Operand operand{.buffer = nb::cast<std::uint32_t>(record["buffer"]),
                  .offset = read_expr_id(record["offset"], exprs),
                  .access = record["access"].equal(nb::str("r")) ? Access::read : Access::read_write};
  if (record.contains("region")) {
    const nb::object region = record["region"];
    operand.region = {nb::cast<std::int64_t>(region["item"]), read_expr_ids(region["sizes"], exprs),
                      read_expr_ids(region["strides"], exprs)};
    if (operand.region->sizes.size() != operand.region->strides.size()) {
      throw nb::value_error("a region needs one stride for each size");
    }
  }
  return operand;
}

nb::list predecessors(const nb::list& nodes, const std::vector<bool>& floats, const std::vector<bool>& never_negative,
                      const nb::list& operands) {
  Variant variant;
  for (std::size_t symbol = 0; symbol < floats.size(); ++symbol) {
    variant.symbols.push_back({.is_float = floats[symbol],
                               .min = never_negative.at(symbol) ? std::optional<std::int64_t>(0) : std::nullopt,
                               .source = Symbol::Source::scalar});
  }
  variant.exprs = read_exprs(nodes, variant.symbols);
  variant.steps.resize(operands.size());
  std::vector<const Step*> steps;
  for (Step& step : variant.steps) {
    for (const nb::handle record : operands[steps.size()]) {
      step.operands.push_back(read_operand(nb::cast<nb::dict>(record), variant.exprs));
    }
    steps.push_back(&step);
  }
  const schedule::Dag dag = schedule::derive_edges(steps, schedule::to_polynomials(variant));
  nb::list found;
  for (std::uint32_t node = 0; node < dag.size(); ++node) {
    nb::set parents;
    for (const std::uint32_t parent : dag.parents(node)) {
      parents.add(parent);
    }
    found.append(parents);
  }
  return found;
}

} // namespace

void bind_edges(nb::module_& module) { module.def("predecessors", &predecessors); }

} // namespace ingot::python
