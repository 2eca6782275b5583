#pragma once

namespace ingot::python {

/// Whether no other thread of the interpreter could use a GPU. Needs the GIL, and runs Python code only when the
/// threads have changed.
bool is_sole_thread();

} // namespace ingot::python
