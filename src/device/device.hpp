#pragma once

// What the runtime needs of a device. Failures throw Fault::device. A device is thread-safe; an arena, a fence or a
// graph is for one thread at a time. Everything but destructors and info() needs a Scope on the calling thread.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "device/caller_graphs.hpp"
#include "device/launch.hpp"
#include "device/view.hpp"

namespace ingot::device {

/// With DLPack's codes.
enum class Kind : std::uint8_t { cpu = 1, cuda = 2, hip = 10 };

struct Id {
  Kind kind = Kind::cpu;
  int index = 0;
  bool operator==(const Id&) const = default;
};

struct Info {
  Id id;
  std::string name;   ///< "cuda:0"
  std::string target; ///< "sm_90"
  std::string product;
  int architecture = 0; ///< 90; only for NVIDIA
  std::int64_t processors = 0;
  std::int64_t wave_size = 32; ///< the threads of a warp
  std::int64_t max_threads = 0;
  std::int64_t shared_memory = 0; ///< the most that one block can have
  std::int64_t total_memory = 0;
  std::int64_t driver_version = 0; ///< 12080; only for NVIDIA
  bool virtual_memory = false;     ///< it can map pages at addresses of our choice
  bool host_page_tables = false;   ///< it reaches all host memory as if that were pinned
};

/// A stream as one call finds it.
struct Queue {
  Stream stream = nullptr;
  std::uint64_t id = 0;      ///< unlike the handle, never that of a destroyed stream; 0 for the default stream
  std::uint64_t capture = 0; ///< nonzero while the caller captures it, and different for each capture
  bool waits = false;        ///< the host will wait for its work, so a fence may wait for the caller's graphs too
};

/// Memory that only grows. Growing may move it, and lose the contents.
class Arena {
public:
  Arena() = default;
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  virtual ~Arena() = default;

  /// A failure leaves it as it was.
  virtual void grow(std::int64_t bytes) = 0;
  /// The size that grow(bytes) gives it.
  [[nodiscard]] virtual std::int64_t rounded(std::int64_t bytes) const { return bytes; }
  /// From now on, addresses that it has had stay valid when it grows.
  virtual void keep_addresses() {}
  [[nodiscard]] const Extent& extent() const { return extent_; }

protected:
  void set_extent(Extent extent) { extent_ = extent; }

private:
  Extent extent_;
};

/// The end of the last work on some resource. The base class is right for a device whose calls block.
class Fence {
public:
  Fence() = default;
  Fence(const Fence&) = delete;
  Fence& operator=(const Fence&) = delete;
  virtual ~Fence() = default;

  /// Moves the fence behind what is now queued.
  virtual void mark(const Queue& /*queue*/) noexcept {}
  /// The same, and wait() then never waits for later work too. That can cost a driver call more.
  virtual void mark_exactly(const Queue& /*queue*/) noexcept {}
  /// Makes later work on the queue wait for the fence. For a queue that is being captured, it notes the graph instead.
  virtual void order(const Queue& /*queue*/) {}
  virtual void wait() {}
  [[nodiscard]] virtual bool passed() { return true; }
  /// Those that order() has noted.
  [[nodiscard]] const CallerGraphs& graphs() const { return graphs_; }

protected:
  void watch(Device& device, const Queue& queue) { graphs_.watch(device, queue); }

private:
  CallerGraphs graphs_;
};

struct Edge {
  std::uint32_t from;
  std::uint32_t to;
};

/// An executable graph of launches. A change affects only later launches.
class Graph {
public:
  Graph() = default;
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  virtual ~Graph() = default;

  /// Gives a node other arguments and another grid. The two launches have one kind, and one kernel or routine.
  virtual void update(std::size_t node, const Launch& before, const Launch& after) = 0;
  virtual void launch(Stream stream) = 0;
};

/// One of a list of launches that run in turn, in which flags on the device decide what is skipped or repeated.
struct FlowNode {
  enum class Kind : std::uint8_t {
    launch,
    branch,    ///< runs what comes before its `otherwise` if the flag is set, and else what follows that
    otherwise, ///< has an empty launch, as has the end of a branch
    loop,      ///< repeats what comes before its `end` while the flag is set. It may stop after any turn
    end,       ///< a loop's names the flag again
  };
  Kind kind = Kind::launch;
  Launch launch; ///< where there is a flag, Kind::nothing with the address of that int64 as its one argument
};

/// Who changes a graph's nodes. The host takes 2 µs for each. The device takes 7 µs for all of them together, and such
/// a graph replays a little more slowly. It may do so early, beside the work that is queued ahead of the graph.
enum class Patcher : std::uint8_t { host, device, device_early };

struct CopyRange {
  std::byte* to;
  const std::byte* from;
  std::int64_t bytes;
};

/// A TensorMap of the plan with its numbers filled in.
struct TensorMapShape {
  const TensorMap* map = nullptr;
  std::byte* address = nullptr;
  std::array<std::int64_t, 5> sizes{};
  std::array<std::int64_t, 5> strides{};

  bool operator==(const TensorMapShape&) const = default;
};

class Timer;

class Device {
public:
  explicit Device(const Info& info) : info_(info) {}
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  [[nodiscard]] const Info& info() const { return info_; }
  /// The CPU: its memory is the host's, its calls block, and it checks every access.
  [[nodiscard]] bool is_host() const { return info_.id.kind == Kind::cpu; }

  /// At a multiple of 256 bytes, and never null.
  virtual std::byte* allocate(std::int64_t bytes) = 0;
  /// Waits for queued work.
  virtual void release(std::byte* data) noexcept = 0;
  virtual std::unique_ptr<Arena> make_arena() = 0;
  /// `binary` is a cubin, PTX text, an AMD code object or a tile program.
  virtual std::unique_ptr<Function> load(const Kernel& kernel, std::span<const std::byte> binary) = 0;

  virtual void launch(const Launch& launch, Stream stream) = 0;
  /// Each side is on the host or on this device. Pageable host memory has been read by the time it returns.
  virtual void copy(const CopyRange& range, Stream stream) = 0;
  /// Within this device.
  virtual void copy_many(std::span<const CopyRange> ranges, Stream stream) = 0;
  virtual void copy_strided(const View& to, const View& from, Stream stream) = 0;

  // The defaults of the rest are right for a device whose calls block.

  /// Host memory that copy() reads and writes in the stream's order. As allocate() otherwise.
  virtual std::byte* allocate_pinned(std::int64_t bytes) { return allocate(bytes); }
  virtual void release_pinned(std::byte* data) noexcept { release(data); }
  virtual Stream create_stream() { return nullptr; }
  virtual void destroy_stream(Stream /*stream*/) noexcept {}
  /// Whether copy() reads this host memory only when the stream gets there: it is pinned, registered or managed.
  [[nodiscard]] virtual bool reads_late(const std::byte* /*host*/) { return false; }
  virtual Queue inspect(Stream /*stream*/) { return {}; }
  /// For work that belongs to no stream of the caller's. On the default stream it would break a capture.
  virtual Queue background() { return {}; }
  /// For a stream that is being captured. It expires when the graph is gone, with its executables and their work.
  virtual std::weak_ptr<void> watch_capture(Stream /*stream*/) { return {}; }
  virtual void synchronize(Stream /*stream*/) {}
  /// Waits for the work of all streams, and disturbs no capture.
  virtual void drain() {}
  virtual std::unique_ptr<Fence> make_fence() { return std::make_unique<Fence>(); }
  virtual std::unique_ptr<Timer> make_timer();
  /// Does at load whatever the first fill or copy would otherwise wait for.
  virtual void warm_up() {}
  virtual EncodedTensorMap encode(const TensorMapShape& shape);
  /// Only for a device that is not the host. Building or patching the node of a library call captures a stream, and
  /// meanwhile any thread that synchronises the device gets an error and ruins the capture.
  /// No node is Kind::nothing. The device patches no library call, cluster or cooperative launch. The graph may be
  /// launched only on `stream` or behind it.
  virtual std::unique_ptr<Graph> build_graph(std::span<const Launch> nodes, std::span<const Edge> edges,
                                             Patcher patcher, Stream stream);
  /// The host patches it. It has no library call, cluster or cooperative launch, and no loop but as its first node.
  virtual std::unique_ptr<Graph> build_flow(std::span<const FlowNode> nodes);
  /// Otherwise its graphs accept no change, and it builds no flows.
  [[nodiscard]] virtual bool patches_graphs() const { return true; }

private:
  friend class Scope;
  /// Never fails: if the device can't be made current, the next operation says so.
  virtual std::uint64_t enter() noexcept { return 0; }
  virtual void leave(std::uint64_t /*token*/) noexcept {}

  const Info& info_;
};

/// Makes a device current on this thread, and then restores what was. Scopes nest.
class Scope {
public:
  explicit Scope(Device& device) : device_(device), token_(device.enter()) {}
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
  ~Scope() { device_.leave(token_); }

private:
  Device& device_;
  std::uint64_t token_;
};

} // namespace ingot::device
