#pragma once

// NVTX ranges, for tools such as Nsight Systems. NVTX has no library: a tool names itself in NVTX_INJECTION64_PATH.

#include <string>

namespace ingot::device::nvtx {

/// Opens the tool on first use.
bool attached();
/// These two need a tool. The name is shown as plain text.
void push(const std::string& name);
void pop() noexcept;

/// A range on this thread. `name()` is called only when a tool is attached.
class Range {
public:
  template <class Name> explicit Range(const Name& name) {
    if (open_) [[unlikely]] {
      push(name());
    }
  }
  Range(const Range&) = delete;
  Range& operator=(const Range&) = delete;
  ~Range() {
    if (open_) [[unlikely]] {
      pop();
    }
  }

private:
  bool open_ = attached();
};

} // namespace ingot::device::nvtx
