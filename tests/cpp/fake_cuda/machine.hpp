#pragma once

// A stand-in for libcuda.so.1 and cuBLASLt with two H100s, which runs the tests' kernels on the host.
//
// It is as awkward as CUDA's rules allow, so that a missing wait or edge changes a result: queued work runs only when
// something waits for it, a graph runs its latest ready node first, and a kernel that may start beside another and
// never waits for it runs before it. With INGOT_FAKE_NO_VIRTUAL_MEMORY set, the cards can't map pages.

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "device/gpu/cuda_types.hpp"
#include "fake_cuda/control.hpp"

namespace ingot::fake {

namespace cuda = device::cuda;

inline constexpr int kInvalidValue = 1;
inline constexpr int kInvalidContext = 201;
inline constexpr int kNotSupported = 801;
inline constexpr int kCaptureUnsupported = 900;
inline constexpr int kCaptureImplicit = 906;

inline constexpr int kProcessors = 132;
inline constexpr int kBlocksPerProcessor = 32;
inline constexpr std::size_t kCardBytes = std::size_t{1} << 30U;

using Work = std::function<void()>;

struct Function {
  std::string name;
  std::vector<std::size_t> parameters; ///< their sizes
  unsigned needs_shared = 0;
  unsigned allowed_shared = 48 * 1024;
  bool overlaps = false; ///< it is written to start before its predecessor ends
  bool beside = false;   ///< it needs nothing of its predecessor, and never waits
  void* context = nullptr;
};

/// A kernel node's grid and parameters, which the device may patch.
struct Patchable {
  const Function* function;
  cuda::KernelNodeParams params;
  std::vector<std::byte> bytes;

  /// As the driver does, it aligns each parameter, and a tensor map by its address in the constant bank.
  static std::size_t offset_of(const Function& function, std::size_t index);
  explicit Patchable(const cuda::KernelNodeParams& given);
  void run() const;
};

struct Graph;

struct Node {
  Work work;
  const Function* function = nullptr;
  std::vector<std::size_t> parents;
  std::optional<std::size_t> starts_beside; ///< the start of its programmatic edge
  bool cooperative = false;
  std::shared_ptr<const Patchable> built;
  std::shared_ptr<Patchable> on_device; ///< if it may be patched there
  std::vector<Graph> body;              ///< one, if it is a conditional node
  bool repeats = false;
};

struct Graph : std::vector<Node> {
  std::vector<std::shared_ptr<void>> objects; ///< each executable and each queued launch has a copy
  bool uploaded = false;
  std::uint64_t condition = 0; ///< of a conditional node's body
};

struct Stream {
  std::uint64_t id = 0;
  bool blocking = false; ///< it is ordered with the default stream
  std::deque<Work> pending;
  std::uint64_t last_ordinary = 0; ///< the number of the last work that waited for all before it
  std::uint64_t done = 0;
  std::shared_ptr<Graph> capture; ///< shared with the streams that have joined it
  std::uint64_t captures = 0;
  int mode = 0;
  bool ruined = false; ///< its capture

  /// Runs its work until `count` pieces are done.
  void drain(std::uint64_t count = UINT64_MAX);
  void enqueue(Work work);
  /// It runs before the work that it may start beside.
  void enqueue_beside(Work work);
};

struct Machine {
  std::recursive_mutex mutex;
  Control control;
  std::deque<Stream> streams{2};           ///< each GPU's default one comes first; none is ever freed
  std::map<std::byte*, std::byte*> memory; ///< device memory: from begin to end
  std::vector<bool> conditions{false};     ///< a handle is an index
  std::set<std::byte*> pinned;             ///< the beginnings of what is really the host's

  Stream& stream(void* handle);
  void drain_all();
  [[nodiscard]] bool on_device(const void* address) const;
};

Machine& machine();
/// The thread's stack of contexts. A context is its GPU's index plus one.
std::vector<void*>& contexts();

/// Runs one driver function: takes the lock, records the call, and fails it when a test asked or no context is current.
int enter(const char* name, const std::function<int()>& body, bool needs_context = true);

/// These two ruin the captures that forbid such a call, and return the error that it then gets.
int use_default_stream();
int make_unsafe_call();
bool has_virtual_memory();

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
