#include "device/registry.hpp"

#include <charconv>
#include <map>
#include <mutex>

#include "base/error.hpp"
#include "device/cpu/cpu_device.hpp"
#include "device/gpu/gpu_device.hpp"

namespace ingot::device {
namespace {

struct Gpus {
  Driver driver;
  std::vector<Info> infos;
  std::string absence; ///< why there are none
  std::mutex mutex;
  std::map<int, GpuDevice> opened;

  Gpus() {
    try {
      driver = open_cuda_driver();
      infos = list_gpus(driver);
    } catch (const Error& error) {
      absence = error.what();
    }
  }
};

// Never destroyed: a model may outlive this file's statics, and the driver shuts itself down at exit.
Gpus& machine() {
  static auto* const gpus = new Gpus;
  return *gpus;
}

} // namespace

std::span<const Info> gpus() { return machine().infos; }

Id parse_id(std::string_view name) {
  if (name == "cpu" || name == "cuda") {
    return {name == "cpu" ? Kind::cpu : Kind::cuda, 0};
  }
  if (constexpr std::string_view kPrefix = "cuda:"; name.starts_with(kPrefix)) {
    int index = 0;
    const char* end = name.data() + name.size();
    const auto parsed = std::from_chars(name.data() + kPrefix.size(), end, index);
    if (parsed.ec == std::errc() && parsed.ptr == end && index >= 0) {
      return {Kind::cuda, index};
    }
  }
  fail(Fault::argument, "device: expected 'cpu', 'cuda' or 'cuda:N', got '", name, "'");
}

const Info& describe(Id id) {
  if (id.kind == Kind::cpu) {
    return cpu_device().info();
  }
  const Gpus& all = machine();
  if (id.index < 0 || static_cast<std::size_t>(id.index) >= all.infos.size()) {
    fail(Fault::device, "device cuda:", id.index, " is not available: ",
         all.absence.empty() ? concat("the driver has ", all.infos.size(), " GPUs") : all.absence);
  }
  return all.infos[static_cast<std::size_t>(id.index)];
}

Device& open(Id id) {
  if (id.kind == Kind::cpu) {
    return cpu_device();
  }
  const Info& info = describe(id);
  Gpus& all = machine();
  const std::scoped_lock lock(all.mutex);
  return all.opened.try_emplace(id.index, all.driver, info).first->second;
}

} // namespace ingot::device
