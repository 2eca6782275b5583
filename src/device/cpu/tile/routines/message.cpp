// A kernel's own assertions and prints.
#include <cstdio>
#include <sstream>
#include <utility>

#include "base/error.hpp"
#include "device/cpu/tile/routines/bounds.hpp"
#include "device/cpu/tile/routines/vector.hpp"

namespace ingot::tile {
namespace {

/// An assertion's text is fixed. To name a value, a kernel prints one integer under that text just before it fails.
struct Printed {
  std::string text; ///< Triton puts a space before it, and a colon and a space after
  int64_t value = 0;
};

Printed& last_printed() {
  thread_local Printed printed;
  return printed;
}

[[noreturn, gnu::noinline]] void report(const Message& message) {
  const Printed printed = std::exchange(last_printed(), {});
  const bool named = !printed.text.empty() && concat(message.text, ": ").ends_with(printed.text.substr(1));
  fail(Fault::device, "assertion failed", at_source(message.source), ": ", message.text,
       named ? concat(": got ", printed.value) : "");
}

struct Assert {
  template <int> static void run(const Step& step, Frame& frame) {
    int32_t all = -1;
    for (const int32_t holds : std::span(step.input<int32_t>(frame, 0), step.count)) {
      all &= holds;
    }
    if (all == 0) {
      report(step.get<Message>());
    }
  }
};

void print(const Step& step, Frame& frame) {
  const auto& message = step.get<Message>();
  const Shape& shape = message.shape;
  if (message.has_value && shape.mask() == 0 && message.notation == Notation::decimal && !is_float(message.element)) {
    last_printed() = {std::string(message.text), step.input<int64_t>(frame, 0)[0]};
  }
  std::ostringstream text;
  for (uint32_t at = 0; at <= shape.mask(); ++at) {
    text << "pid (" << frame.id[0] << ", " << frame.id[1] << ", " << frame.id[2] << ")";
    if (!message.has_value) {
      text << message.text << '\n';
      continue;
    }
    text << " idx (";
    for (int axis = 0; axis < shape.rank; ++axis) {
      text << (axis > 0 ? ", " : "") << ((at & shape.mask(axis)) >> shape.shift(axis));
    }
    text << ')' << message.text;
    if (message.notation == Notation::hexadecimal) {
      text << "0x" << std::hex << step.input<uint64_t>(frame, 0)[at] << std::dec;
    } else if (is_float(message.element)) {
      text << std::fixed << step.input<double>(frame, 0)[at];
    } else if (message.notation == Notation::unsigned_decimal) {
      text << step.input<uint64_t>(frame, 0)[at];
    } else {
      text << step.input<int64_t>(frame, 0)[at];
    }
    text << '\n';
  }
  // One write keeps the lines of different programs apart. A closed output is no reason to fail the kernel.
  static_cast<void>(std::fputs(text.str().c_str(), stdout));
  static_cast<void>(std::fflush(stdout));
}

} // namespace

Routine assert_routine() { return vectorised<Assert>(); }
Routine print_routine() { return print; }

} // namespace ingot::tile
