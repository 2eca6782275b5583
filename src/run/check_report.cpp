#include "run/check_report.hpp"

#include <cstring>

#include "base/error.hpp"

namespace ingot::run {
namespace {

struct Words {
  std::int64_t code = 0;
  std::int64_t value = 0;
};

} // namespace

std::uint64_t CheckReport::open(device::Device& device) {
  if (memory_.data() == nullptr) {
    memory_ = device::Memory::pinned(device, sizeof(Words));
  }
  std::memset(memory_.data(), 0, sizeof(Words));
  return device::to_word(memory_.data());
}

void CheckReport::raise(const Functions& functions) const {
  Words words;
  std::memcpy(&words, memory_.data(), sizeof(words));
  if (words.code == 0) {
    return;
  }
  for (const auto& function : functions) {
    for (const KernelCheck& check : function->kernel().checks) {
      if (check.code == words.code) {
        fail(Fault::check, check.text, check.valued ? concat(": got ", words.value) : "");
      }
    }
  }
  fail(Fault::check, "a kernel's check with the unknown code ", words.code, " failed");
}

} // namespace ingot::run
