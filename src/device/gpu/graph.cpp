#include <unistd.h>

#include <atomic>
#include <cstdlib>

#include "base/error.hpp"
#include "device/gpu/function.hpp"

namespace ingot::device {
namespace {

class GpuGraph final : public Graph {
public:
  GpuGraph(GpuDevice& device, std::span<const Launch> launches, std::span<const Edge> edges)
      : device_(device), driver_(device.driver()), capture_stream_(device, driver_.stream_destroy),
        graph_(device, driver_.graph_destroy), exec_(device, driver_.exec_destroy) {
    driver_.check(driver_.graph_create(graph_.out(), 0), "create a graph");
    for (const Launch& launch : launches) {
      add_node(launch);
    }
    add_edges(launches, edges);
    dump_graph(driver_, graph_.get());
    driver_.check(driver_.instantiate(exec_.out(), graph_.get(), 0), "instantiate a graph");
    for (std::size_t node = 0; node < launches.size(); ++node) {
      enable(nodes_[node], launches[node].kind != Launch::Kind::nothing);
    }
  }

  [[nodiscard]] bool accepts(std::size_t index, const Launch& launch) const override {
    const Node& node = nodes_[index];
    // The driver does not apply all of another routine's launch attributes, such as its cluster size.
    if (node.routine || launch.kind == Launch::Kind::library) {
      return launch.kind == Launch::Kind::library && launch.routine == node.routine;
    }
    if (launch.kind == Launch::Kind::nothing) {
      // A graph with a disabled cooperative node faults the context (seen on driver 580).
      return !node.starts_early && !node.lets_start_early && node.traits == LaunchTraits{};
    }
    return traits_of(launch) == node.traits && (!node.starts_early || starts_early(launch));
  }

  void update(std::size_t index, const Launch& launch) override {
    Node& node = nodes_[index];
    if (launch.kind == Launch::Kind::library) {
      GpuHandle child(device_, driver_.graph_destroy);
      capture(launch, child);
      driver_.check(driver_.exec_set_child(exec_.get(), node.handle, child.get()), "patch a graph's library call");
    } else if (launch.kind != Launch::Kind::nothing) {
      driver_.check(driver_.exec_set_kernel(exec_.get(), node.handle, &KernelCall(device_, launch).node()),
                    "patch a graph's kernel");
    }
    enable(node, launch.kind != Launch::Kind::nothing);
  }

  void launch(Stream stream) override { driver_.check(driver_.exec_launch(exec_.get(), stream), "launch a graph"); }

private:
  struct Node {
    cuda::Handle handle = nullptr;
    std::shared_ptr<const Routine> routine;
    LaunchTraits traits;
    bool starts_early = false; ///< a programmatic edge ends here
    bool lets_start_early = false;
    bool enabled = true;
  };

  void add_node(const Launch& launch) {
    Node& node = nodes_.emplace_back();
    if (launch.kind == Launch::Kind::library) {
      GpuHandle child(device_, driver_.graph_destroy);
      capture(launch, child);
      driver_.check(driver_.graph_add_child(&node.handle, graph_.get(), nullptr, 0, child.get()),
                    "add a library call to a graph");
      node.routine = launch.routine;
      return;
    }
    const KernelCall call(device_, launch);
    driver_.check(driver_.graph_add_kernel(&node.handle, graph_.get(), nullptr, 0, &call.node()),
                  "add a kernel to a graph");
    for (const cuda::LaunchAttribute& attribute : call.attributes()) {
      driver_.check(driver_.graph_set_attribute(node.handle, attribute.id, attribute.value.data()),
                    "set a launch attribute in a graph");
    }
    node.traits = traits_of(launch);
  }

  void add_edges(std::span<const Launch> launches, std::span<const Edge> edges) {
    std::vector<unsigned> parents(launches.size());
    for (const Edge& edge : edges) {
      ++parents[edge.to];
    }
    for (const auto& [from, to] : edges) {
      const Launch::Kind kind = launches[from].kind;
      const bool early = parents[to] == 1 && starts_early(launches[to]) && kind != Launch::Kind::library &&
                         kind != Launch::Kind::nothing;
      nodes_[to].starts_early = early;
      nodes_[from].lets_start_early |= early;
      driver_.check(driver_.graph_add_edges(graph_.get(), &nodes_[from].handle, &nodes_[to].handle,
                                            early ? &cuda::kProgrammaticEdge : nullptr, 1),
                    "add an edge to a graph");
    }
  }

  void capture(const Launch& launch, GpuHandle& child) {
    if (capture_stream_.get() == nullptr) {
      *capture_stream_.out() = device_.create_stream();
    }
    capture_graph(driver_, capture_stream_.get(), child,
                  [&] { launch.routine->enqueue(launch.args, capture_stream_.get()); });
  }

  void enable(Node& node, bool enabled) {
    if (node.enabled != enabled) {
      driver_.check(driver_.exec_enable(exec_.get(), node.handle, enabled ? 1 : 0), "switch a graph's node");
      node.enabled = enabled;
    }
  }

  GpuDevice& device_;
  const Driver& driver_;
  GpuHandle capture_stream_;
  GpuHandle graph_; ///< kept because its nodes name those of the executable
  GpuHandle exec_;
  std::vector<Node> nodes_;
};

} // namespace

void capture_graph(const Driver& driver, Stream stream, GpuHandle& graph, const std::function<void()>& enqueue) {
  driver.check(driver.capture_begin(stream, cuda::kCaptureModeRelaxed), "capture a graph");
  try {
    enqueue();
  } catch (...) {
    driver.capture_end(stream, graph.out());
    throw;
  }
  driver.check(driver.capture_end(stream, graph.out()), "capture a graph");
}

void dump_graph(const Driver& driver, cuda::Handle graph) {
  static std::atomic<unsigned> count;
  const char* folder = std::getenv("INGOT_DUMP_GRAPHS"); // NOLINT(concurrency-mt-unsafe)
  if (folder != nullptr && *folder != '\0') {
    const std::string path = concat(folder, "/graph-", getpid(), "-", count++, ".dot");
    driver.check(driver.graph_print(graph, path.c_str(), cuda::kDotVerbose), "write", path);
  }
}

std::unique_ptr<Graph> GpuDevice::build_graph(std::span<const Launch> nodes, std::span<const Edge> edges) {
  return std::make_unique<GpuGraph>(*this, nodes, edges);
}

} // namespace ingot::device
