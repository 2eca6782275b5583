#include "device/nvtx.hpp"

#include <dlfcn.h>

#include <array>
#include <cstdint>
#include <cstdlib>

#include "base/text.hpp"

namespace ingot::device::nvtx {
namespace {

// A tool asks for each module's table of slots, and puts its functions in them. The numbers are those of nvtxTypes.h.
using Function = void (*)();
constexpr std::array<unsigned, 7> kSlotCounts{0, 16, 9, 15, 7, 16, 7};
constexpr std::size_t kMaxSlots = 16;
constexpr std::size_t kCoreModule = 1;
constexpr std::size_t kRangePush = 9;
constexpr std::size_t kRangePop = 11;
constexpr std::uint32_t kCallbacksTable = 1;
constexpr std::uint32_t kVersionTable = 3;

struct Module {
  std::array<Function, kMaxSlots> slots{};
  std::array<Function*, kMaxSlots + 1> table{}; ///< null at both ends
};
std::array<Module, kSlotCounts.size()> modules;

int module_table(unsigned index, Function*** table, unsigned* size) {
  if (index == 0 || index >= modules.size()) {
    return 0;
  }
  Module& found = modules[index];
  for (unsigned slot = 1; slot < kSlotCounts[index]; ++slot) {
    found.table[slot] = &found.slots[slot];
  }
  if (table != nullptr) {
    *table = found.table.data();
  }
  if (size != nullptr) {
    *size = kSlotCounts[index];
  }
  return 1;
}

struct Callbacks {
  std::size_t size = sizeof(Callbacks);
  decltype(&module_table) get = module_table;
};

struct Version {
  std::size_t size = sizeof(Version);
  std::uint32_t version = 3;
  std::uint32_t reserved = 0;
  void (*tell_version)(std::uint32_t) = [](std::uint32_t /*version*/) {};
};

const void* export_table(std::uint32_t id) {
  static const Callbacks callbacks;
  static const Version version;
  if (id == kCallbacksTable) {
    return &callbacks;
  }
  return id == kVersionTable ? &version : nullptr;
}

bool attach() {
  const char* path = secure_getenv("NVTX_INJECTION64_PATH");
  void* tool = path != nullptr ? dlopen(path, RTLD_LAZY) : nullptr;
  void* start = tool != nullptr ? dlsym(tool, "InitializeInjectionNvtx2")
                                : dlsym(RTLD_DEFAULT, "InitializeInjectionNvtx2Preinject");
  const auto& core = modules[kCoreModule].slots;
  return start != nullptr && reinterpret_cast<int (*)(decltype(&export_table))>(start)(export_table) != 0 &&
         core[kRangePush] != nullptr && core[kRangePop] != nullptr;
}

} // namespace

bool attached() {
  static const bool found = attach();
  return found;
}

void push(const std::string& name) {
  reinterpret_cast<int (*)(const char*)>(modules[kCoreModule].slots[kRangePush])(plain_text(name).c_str());
}

void pop() noexcept { reinterpret_cast<int (*)()>(modules[kCoreModule].slots[kRangePop])(); }

} // namespace ingot::device::nvtx
