#include "comm/nccl_close.hpp"

#include <future>
#include <thread>

#include "library/nccl_api.hpp"

namespace ingot::comm {

void close_nccl(device::Device& device, void* handle, std::chrono::duration<double> patience) noexcept {
  const device::Scope scope(device);
  const library::nccl::Api& api = library::nccl::api();
  const auto deadline = std::chrono::steady_clock::now() + patience;
  int state = api.finalize(handle);
  while (state == library::nccl::kInProgress && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::yield();
    if (const int result = api.state(handle, &state); result != library::nccl::kSuccess) {
      state = result;
    }
  }
  if (state == library::nccl::kSuccess) {
    api.destroy(handle);
  } else {
    abort_nccl(device, handle);
  }
}

void abort_nccl(device::Device& device, void* handle) noexcept {
  std::packaged_task task([&device, handle] {
    const device::Scope scope(device);
    library::nccl::api().abort(handle);
  });
  const std::future<void> done = task.get_future();
  std::thread(std::move(task)).detach();
  done.wait_for(kAbortGrace);
}

} // namespace ingot::comm
