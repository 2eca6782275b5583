#include "library/cudnn.hpp"

#include <mutex>

#include "base/error.hpp"
#include "library/cudnn_plan.hpp"
#include "library/routines.hpp"

namespace ingot::library {
namespace {

constexpr std::size_t kMaxCudnnRoutines = 512;

void* create_handle(const dnn::Api& api) {
  void* handle = nullptr;
  return api.create_handle(&handle) == 0 ? handle : nullptr;
}

/// The library on one device. Like the device's context, it lasts until the process ends.
struct CudnnInstance {
  /// Building a plan can take a second, so it has a handle and a lock of its own, and holds up no call that is ready.
  explicit CudnnInstance(const dnn::Api& table)
      : api(table), running(create_handle(api)), planning(create_handle(api)), planner(api, planning, nullptr) {}

  const dnn::Api& api;
  void* running;
  std::mutex running_mutex; ///< the stream is a field of the handle
  void* planning;
  std::mutex planning_mutex;
  dnn::Planner planner;
  std::mutex routines_mutex;
  Routines<CudnnShape> routines{kMaxCudnnRoutines};
};

class Call final : public device::Routine {
public:
  Call(CudnnInstance& instance, dnn::Plan plan) : instance_(instance), plan_(std::move(plan)) {}

  void enqueue(std::span<const std::uint64_t> args, device::Stream stream) const override {
    std::array<std::int64_t, kCudnnTensors + 2> ids{};
    std::array<const void*, ids.size()> pointers{};
    std::size_t count = 0;
    for (std::size_t i = 0; i < kCudnnTensors; ++i) {
      if (args[i] != 0) {
        ids[count] = static_cast<std::int64_t>(i) + 1;
        pointers[count++] = device::to_address(args[i]);
      }
    }
    for (const dnn::Constant& constant : plan_.operations.constants) {
      ids.at(count) = constant.id;
      pointers[count++] = &constant.value;
    }
    const dnn::Api& api = instance_.api;
    dnn::Descriptor pack(api, dnn::kPack);
    pack.set(dnn::kPackIds, std::span(ids).first(count))
        .set_all(dnn::kPackPointers, dnn::kTypePointer, std::span<const void* const>(pointers).first(count))
        .set(dnn::kPackWorkspace, dnn::kTypePointer, device::to_address(args[kCudnnTensors]));
    if (!pack.finalize()) {
      fail(Fault::device, "cuDNN refuses the addresses of a call");
    }
    const std::scoped_lock lock(instance_.running_mutex);
    int status = api.set_stream(instance_.running, stream);
    status = status != 0 ? status : api.execute(instance_.running, plan_.descriptor, pack.get());
    if (status != 0) {
      fail(Fault::device, "cuDNN cannot run a call: status ", status);
    }
  }

private:
  CudnnInstance& instance_;
  dnn::Plan plan_;
};

CudnnInstance& instance_of(const dnn::Api& api, int index) {
  static std::mutex mutex;
  static auto* const instances = new std::map<int, CudnnInstance>;
  const std::scoped_lock lock(mutex);
  return instances->try_emplace(index, api).first->second;
}

} // namespace

std::shared_ptr<const device::Routine> find_cudnn(device::Device& device, const CudnnShape& shape) {
  const dnn::Api* api = device.info().id.kind == device::Kind::cuda ? dnn::api() : nullptr;
  if (api == nullptr) {
    return nullptr;
  }
  CudnnInstance& instance = instance_of(*api, device.info().id.index);
  if (instance.running == nullptr || instance.planning == nullptr) {
    return nullptr;
  }
  std::unique_lock lock(instance.routines_mutex);
  return instance.routines.find(shape, [&]() -> std::shared_ptr<const device::Routine> {
    lock.unlock();
    std::optional<dnn::Plan> plan = [&] {
      const std::scoped_lock planning(instance.planning_mutex);
      return instance.planner.plan(shape);
    }();
    lock.lock();
    return plan ? std::make_shared<Call>(instance, std::move(*plan)) : nullptr;
  });
}

} // namespace ingot::library
