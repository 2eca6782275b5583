#include "device/registry.hpp"

#include <algorithm>
#include <charconv>
#include <map>
#include <mutex>

#include "base/error.hpp"
#include "device/cpu/cpu_device.hpp"
#include "device/gpu/hip_device.hpp"
#include "device/gpu/hip_driver.hpp"

namespace ingot::device {
namespace {

/// One vendor's.
struct Gpus {
  Driver driver;
  std::vector<Info> infos;
  std::string absence; ///< why there are none
  std::mutex mutex;
  std::map<int, std::unique_ptr<GpuDevice>> opened;

  explicit Gpus(Kind kind) {
    try {
      driver = kind == Kind::hip ? open_hip_driver() : open_cuda_driver();
      infos = kind == Kind::hip ? list_hip_gpus(driver) : list_gpus(driver);
      absence = infos.empty() ? "the driver has no GPU" : "";
    } catch (const Error& error) {
      absence = error.what();
    }
  }
};

// Never destroyed: a model may outlive this file's statics, and the driver shuts itself down at exit.
Gpus& vendor(Kind kind) {
  if (kind == Kind::hip) {
    static auto* const amd = new Gpus(kind);
    return *amd;
  }
  static auto* const nvidia = new Gpus(kind);
  return *nvidia;
}

constexpr std::string_view prefix_of(Kind kind) { return kind == Kind::hip ? "hip:" : "cuda:"; }

} // namespace

std::span<const Info> gpus(Kind kind) { return vendor(kind).infos; }

const std::string& absence(Kind kind) { return vendor(kind).absence; }

std::span<const Info> gpus() {
  static const auto* const all = [] {
    std::vector<Info> infos = vendor(Kind::cuda).infos;
    std::ranges::copy(gpus(Kind::hip), std::back_inserter(infos));
    return new std::vector(std::move(infos));
  }();
  return *all;
}

Id parse_id(std::string_view name) {
  if (name == "cpu") {
    return {};
  }
  for (const Kind kind : {Kind::cuda, Kind::hip}) {
    const std::string_view prefix = prefix_of(kind);
    if (name == prefix.substr(0, prefix.size() - 1)) {
      return {kind, 0};
    }
    if (name.starts_with(prefix)) {
      int index = 0;
      const char* end = name.data() + name.size();
      const auto parsed = std::from_chars(name.data() + prefix.size(), end, index);
      if (parsed.ec == std::errc() && parsed.ptr == end && index >= 0) {
        return {kind, index};
      }
    }
  }
  fail(Fault::argument, "device: expected 'cpu', 'cuda', 'cuda:N', 'hip' or 'hip:N', got '", name, "'");
}

const Info& describe(Id id) {
  if (id.kind == Kind::cpu) {
    return cpu_device().info();
  }
  const Gpus& all = vendor(id.kind);
  if (id.index < 0 || static_cast<std::size_t>(id.index) >= all.infos.size()) {
    fail(Fault::device, "device ", prefix_of(id.kind), id.index, " is not available: ",
         all.absence.empty() ? concat("the driver has ", all.infos.size(), " GPUs") : all.absence);
  }
  return all.infos[static_cast<std::size_t>(id.index)];
}

Device& open(Id id) {
  if (id.kind == Kind::cpu) {
    return cpu_device();
  }
  const Info& info = describe(id);
  Gpus& all = vendor(id.kind);
  const std::scoped_lock lock(all.mutex);
  std::unique_ptr<GpuDevice>& device = all.opened[id.index];
  if (!device) {
    device = id.kind == Kind::hip ? make_hip_device(all.driver, info) : std::make_unique<GpuDevice>(all.driver, info);
  }
  return *device;
}

} // namespace ingot::device
