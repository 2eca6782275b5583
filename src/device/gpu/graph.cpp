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
      return node.overlap == Launch::Overlap::none && !node.lets_start_early && node.traits == LaunchTraits{};
    }
    return traits_of(launch) == node.traits &&
           (node.overlap == Launch::Overlap::none || node.overlap == launch.overlap);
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
    Launch::Overlap overlap = Launch::Overlap::none; ///< otherwise a programmatic edge ends here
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
      if (allowed && parents[to] == 1 && !nodes_[from].routine && launches[from].kind != Launch::Kind::nothing) {
        nodes_[to].overlap = overlap;
        nodes_[from].lets_start_early = true;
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
    if (capture_stream_.get() == nullptr) {
      *capture_stream_.out() = device_.create_stream();
    }
    Stream stream = capture_stream_.get();
    driver_.check(driver_.capture_begin(stream, cuda::kCaptureModeRelaxed), "capture a library call");
    try {
      launch.routine->enqueue(launch.args, stream);
    } catch (...) {
      driver_.capture_end(stream, child.out());
      throw;
    }
    driver_.check(driver_.capture_end(stream, child.out()), "capture a library call");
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
