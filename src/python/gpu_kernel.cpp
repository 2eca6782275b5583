#include "python/bindings.hpp"

namespace ingot::python {

void bind_gpu_kernel(nanobind::module_& /*module*/) {}

} // namespace ingot::python
