#pragma once

// What a caller does with the driver around Ingot's calls.

#include <thread>

#include "device/gpu/driver.hpp"
#include "device/registry.hpp"
#include "runtime/fixture.hpp"

namespace ingot::test {

inline const device::Driver& cuda_driver() {
  static const device::Driver driver = device::open_cuda_driver();
  return driver;
}

/// Calls the driver on the first GPU, and throws its error.
template <class Function, class... Arguments> void drive(Function function, Arguments... arguments) {
  const device::Scope scope(device::open({device::Kind::cuda, 0}));
  cuda_driver().check((cuda_driver().*function)(arguments...), "use the driver in a test");
}

/// A graph of the caller's own, with what `body` queues on the stream. Like PyTorch, it keeps only the executable, and
/// captures in the strictest mode.
class Captured {
public:
  Captured(ingot_stream stream, const std::function<void()>& body) {
    void* graph = nullptr;
    drive(&device::Driver::capture_begin, stream, 0);
    EXPECT_NO_THROW(body());
    drive(&device::Driver::capture_end, stream, &graph);
    drive(&device::Driver::instantiate, &exec_, graph, 0);
    drive(&device::Driver::graph_destroy, graph);
  }
  Captured(const Captured&) = delete;
  Captured& operator=(const Captured&) = delete;
  ~Captured() {
    const device::Scope scope(device::open({device::Kind::cuda, 0}));
    cuda_driver().exec_destroy(exec_);
  }

  void replay(ingot_stream stream) const { drive(&device::Driver::exec_launch, exec_, stream); }

private:
  void* exec_ = nullptr;
};

/// Holds back the stream's later work, as the fake driver does by itself.
inline void keep_busy(ingot_stream stream) {
  drive(
      &device::Driver::launch_host, stream, +[](void*) { std::this_thread::sleep_for(std::chrono::milliseconds(50)); },
      nullptr);
}

} // namespace ingot::test
