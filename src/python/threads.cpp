#include "python/threads.hpp"

#include <nanobind/nanobind.h>

#include <cstdint>

namespace ingot::python {
namespace {

/// More than this many are not all harmless.
constexpr int kFewThreads = 4;

} // namespace

bool is_sole_thread() {
  int count = 0;
  std::uint64_t threads = 0; // A hash of their ids, which are never used again.
  for (PyThreadState* thread = PyInterpreterState_ThreadHead(PyInterpreterState_Get()); thread != nullptr;
       thread = PyThreadState_Next(thread)) {
    if (++count > kFewThreads) {
      return false;
    }
    threads = (threads * 0x9e3779b97f4a7c15U) + PyThreadState_GetID(thread);
  }
  static std::uint64_t known = 0;
  static bool sole = false;
  if (count > 1 && threads != known) {
    sole =
        count == 1 + nanobind::cast<int>(nanobind::module_::import_("ingot._runtime.threads").attr("count_harmless")());
    known = threads;
  }
  return count == 1 || sole;
}

} // namespace ingot::python
