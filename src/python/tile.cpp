#include "python/bindings.hpp"

namespace ingot::python {

void bind_tile(nanobind::module_& /*module*/) {}

} // namespace ingot::python
