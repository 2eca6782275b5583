#include <unistd.h>

#include <atomic>
#include <cstdlib>

#include "base/error.hpp"
#include "device/gpu/function.hpp"
#include "device/gpu/patches.hpp"

namespace ingot::device {
namespace {

class GpuGraph final : public Graph {
public:
  GpuGraph(GpuDevice& device, std::span<const Launch> launches, std::span<const Edge> edges, Patcher patcher,
           Stream stream)
      : device_(device), driver_(device.driver()),
        patch_kernel_(patcher != Patcher::host ? &device.patch_kernel() : nullptr),
        own_stream_(device, driver_.stream_destroy), graph_(device, driver_.graph_destroy),
        exec_(device, driver_.exec_destroy), idle_(device, driver_.event_destroy),
        patched_(device, driver_.event_destroy) {
    driver_.check(driver_.graph_create(graph_.out(), 0), "create a graph");
    for (const Launch& launch : launches) {
      add_node(launch);
    }
    add_edges(launches, edges);
    dump_graph(driver_, graph_.get());
    driver_.check(driver_.instantiate(exec_.out(), graph_.get(), 0), "instantiate a graph");
    // The first launch would otherwise wait for this, and overwrite the device's patches.
    driver_.check(driver_.exec_upload(exec_.get(), stream), "upload a graph");
    if (patcher == Patcher::device_early) {
      *own_stream_.out() = device.create_stream();
      for (GpuHandle* event : {&idle_, &patched_}) {
        driver_.check(driver_.event_create(event->out(), cuda::kEventDisableTiming), "create an event");
      }
      record(idle_, stream);
    }
  }

  void update(std::size_t index, const Launch& before, const Launch& after) override {
    const Node& node = nodes_[index];
    if (patch_kernel_ != nullptr) {
      note_changes(node.on_device, before, after);
    } else if (after.kind == Launch::Kind::library) {
      GpuHandle child(device_, driver_.graph_destroy);
      capture(after, child);
      driver_.check(driver_.exec_set_child(exec_.get(), node.handle, child.get()), "patch a graph's library call");
    } else {
      driver_.check(driver_.exec_set_kernel(exec_.get(), node.handle, &KernelCall(device_, after).node()),
                    "patch a graph's kernel");
    }
  }

  void launch(Stream stream) override {
    const bool early = idle_.get() != nullptr;
    if (early && !patches_.empty()) {
      await(idle_, own_stream_.get());
      patches_.apply(*patch_kernel_, own_stream_.get());
      record(patched_, own_stream_.get());
      await(patched_, stream);
    } else if (!patches_.empty()) {
      patches_.apply(*patch_kernel_, stream);
    }
    driver_.check(driver_.exec_launch(exec_.get(), stream), "launch a graph");
    if (early) {
      record(idle_, stream);
    }
  }

private:
  struct Node {
    cuda::Handle handle = nullptr;
    cuda::Handle on_device = nullptr;
    Launch::Overlap overlap = Launch::Overlap::none; ///< otherwise a programmatic edge ends here
  };

  void record(const GpuHandle& event, Stream stream) const {
    driver_.check(driver_.event_record(event.get(), stream), "record an event");
  }

  void await(const GpuHandle& event, Stream stream) const {
    driver_.check(driver_.stream_wait(stream, event.get(), 0), "order two streams");
  }

  void note_changes(cuda::Handle node, const Launch& before, const Launch& after) {
    const auto note_words = [&](std::size_t offset, std::span<const std::uint64_t> old, const auto& words) {
      for (std::size_t i = 0; i < old.size(); ++i) {
        if (old[i] != words[i]) {
          patches_.set_parameter(node, offset + (8 * i), 8, words[i]);
        }
      }
    };
    if (after.kind != Launch::Kind::kernel) {
      note_words(0, before.args, after.args);
      patches_.set_grid(node, KernelCall(device_, after).node().grid);
      return;
    }
    const auto places = static_cast<const GpuFunction*>(after.function)->places();
    for (std::size_t i = 0; i < places.size(); ++i) {
      if (places[i].bytes == sizeof(EncodedTensorMap)) {
        note_words(places[i].offset, before.maps[before.args[i]].words, after.maps[after.args[i]].words);
      } else if (before.args[i] != after.args[i]) {
        patches_.set_parameter(node, places[i].offset, places[i].bytes, after.args[i]);
      }
    }
    if (before.grid != after.grid) {
      patches_.set_grid(node, after.grid);
    }
  }

  void add_node(const Launch& launch) {
    Node& node = nodes_.emplace_back();
    if (launch.kind == Launch::Kind::library) {
      GpuHandle child(device_, driver_.graph_destroy);
      capture(launch, child);
      driver_.check(driver_.graph_add_child(&node.handle, graph_.get(), nullptr, 0, child.get()),
                    "add a library call to a graph");
      return;
    }
    const KernelCall call(device_, launch);
    driver_.check(driver_.graph_add_kernel(&node.handle, graph_.get(), nullptr, 0, &call.node()),
                  "add a kernel to a graph");
    for (const cuda::LaunchAttribute& attribute : call.attributes()) {
      driver_.check(driver_.graph_set_attribute(node.handle, attribute.id, attribute.value.data()),
                    "set a launch attribute in a graph");
    }
    if (cuda::DeviceUpdatable value; patch_kernel_ != nullptr) {
      driver_.check(driver_.graph_set_attribute(node.handle, cuda::kLaunchDeviceUpdatable, &value),
                    "let the device patch a graph's kernel");
      node.on_device = value.node;
    }
  }

  /// `edges` come in the order of their ends.
  void add_edges(std::span<const Launch> launches, std::span<const Edge> edges) {
    std::vector<unsigned> parents(launches.size());
    for (const Edge& edge : edges) {
      ++parents[edge.to];
    }
    for (const auto& [from, to] : edges) {
      const Launch::Overlap overlap = launches[to].overlap;
      const bool allowed = overlap == Launch::Overlap::previous
                               ? from + 1 == to
                               : overlap == Launch::Overlap::any && nodes_[from].overlap != Launch::Overlap::previous;
      if (allowed && parents[to] == 1 && launches[from].kind != Launch::Kind::library) {
        nodes_[to].overlap = overlap;
        add_edge(from, to, &cuda::kProgrammaticEdge);
        continue;
      }
      add_edge(from, to, nullptr);
      // A user's kernel need not wait for the one that it started beside, so its end says nothing about that one.
      for (std::uint32_t node = from; nodes_[node].overlap == Launch::Overlap::previous; --node) {
        add_edge(node - 1, to, nullptr);
      }
    }
  }

  void add_edge(std::uint32_t from, std::uint32_t to, const cuda::EdgeData* data) {
    driver_.check(driver_.graph_add_edges(graph_.get(), &nodes_[from].handle, &nodes_[to].handle, data, 1),
                  "add an edge to a graph");
  }

  void capture(const Launch& launch, GpuHandle& child) {
    if (own_stream_.get() == nullptr) {
      *own_stream_.out() = device_.create_stream();
    }
    Stream stream = own_stream_.get();
    driver_.check(driver_.capture_begin(stream, cuda::kCaptureModeRelaxed), "capture a library call");
    try {
      launch.routine->enqueue(launch.args, stream);
    } catch (...) {
      driver_.capture_end(stream, child.out());
      throw;
    }
    driver_.check(driver_.capture_end(stream, child.out()), "capture a library call");
  }

  GpuDevice& device_;
  const Driver& driver_;
  const PatchKernel* patch_kernel_; ///< null if the host patches
  Patches patches_;
  GpuHandle own_stream_; ///< for captures, or for early patches
  GpuHandle graph_;      ///< kept because its nodes name those of the executable
  GpuHandle exec_;
  GpuHandle idle_; ///< with early patches, it follows the last launch
  GpuHandle patched_;
  std::vector<Node> nodes_;
};

} // namespace

void dump_graph(const Driver& driver, cuda::Handle graph) {
  static std::atomic<unsigned> count;
  const char* folder = std::getenv("INGOT_DUMP_GRAPHS"); // NOLINT(concurrency-mt-unsafe)
  if (folder != nullptr && *folder != '\0') {
    const std::string path = concat(folder, "/graph-", getpid(), "-", count++, ".dot");
    driver.check(driver.graph_print(graph, path.c_str(), cuda::kDotVerbose), "write", path);
  }
}

std::unique_ptr<Graph> GpuDevice::build_graph(std::span<const Launch> nodes, std::span<const Edge> edges,
                                              Patcher patcher, Stream stream) {
  return std::make_unique<GpuGraph>(*this, nodes, edges, patcher, stream);
}

} // namespace ingot::device
