#pragma once

// A stand-in for libcuda.so.1 and cuBLASLt with two H100s, which runs the tests' kernels on the host.
//
// It is as awkward as CUDA's rules allow, so that a missing wait or edge changes a result: queued work runs only when
// something waits for it, and a graph runs its latest ready node first.

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "device/gpu/cuda_types.hpp"
#include "fake_cuda/control.hpp"

namespace ingot::fake {

namespace cuda = device::cuda;

inline constexpr int kInvalidValue = 1;
inline constexpr int kInvalidContext = 201;

using Work = std::function<void()>;

struct Function {
  std::string name;
  std::vector<std::size_t> parameters; ///< their sizes
  unsigned needs_shared = 0;
  unsigned allowed_shared = 48 * 1024;
  bool waits = false; ///< for its predecessor, by itself
  void* context = nullptr;
};

struct Node {
  Work work;
  const Function* function = nullptr;
  std::vector<std::size_t> parents;
  bool starts_early = false;
  bool cooperative = false;
  bool enabled = true;
};

using Graph = std::vector<Node>;

struct Stream {
  std::uint64_t id = 0;
  std::deque<Work> pending;
  std::uint64_t done = 0;
  std::unique_ptr<Graph> capture;
  std::uint64_t captures = 0;

  /// Runs its work until `count` pieces are done.
  void drain(std::uint64_t count = UINT64_MAX);
  void enqueue(Work work);
};

struct Machine {
  std::recursive_mutex mutex;
  Control control;
  std::deque<Stream> streams{2};           ///< each GPU's default one comes first; none is ever freed
  std::map<std::byte*, std::byte*> memory; ///< device memory: from begin to end

  Stream& stream(void* handle);
  void drain_all();
  [[nodiscard]] bool on_device(const void* address) const;
};

Machine& machine();
/// The thread's stack of contexts. A context is its GPU's index plus one.
std::vector<void*>& contexts();

/// Runs one driver function: takes the lock, records the call, and fails it when a test asked or no context is current.
int enter(const char* name, const std::function<int()>& body, bool needs_context = true);

/// A launch with a copy of its parameters; empty when the driver would refuse it.
Work bind_kernel(const cuda::KernelNodeParams& params);

template <class Type> int create(void** handle, Type value) {
  *handle = new Type(std::move(value));
  ++machine().control.handles;
  return 0;
}

template <class Type> int destroy(void* handle) {
  delete static_cast<Type*>(handle);
  --machine().control.handles;
  return 0;
}

} // namespace ingot::fake

#define FAKE_API extern "C" __attribute__((visibility("default"))) int
