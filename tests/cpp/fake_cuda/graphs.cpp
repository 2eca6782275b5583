#include <algorithm>
#include <bit>
#include <fstream>

#include "fake_cuda/machine.hpp"

namespace ingot::fake {
namespace {

Graph* find_body(Graph& graph, std::uint64_t condition) {
  Graph* found = graph.condition == condition ? &graph : nullptr;
  for (Node& node : graph) {
    found = found != nullptr || node.body.empty() ? found : find_body(node.body[0], condition);
  }
  return found;
}

// A node's handle is its index plus one, below its graph's condition. It is the same in an executable.
std::size_t index_of(void* handle) { return static_cast<std::uint32_t>(std::bit_cast<std::size_t>(handle)) - 1; }

Node& node_of(void* graph, void* handle) {
  return find_body(*static_cast<Graph*>(graph), std::bit_cast<std::uint64_t>(handle) >> 32U)->at(index_of(handle));
}

thread_local void* building = nullptr; ///< the graph that last got a node

int add(void** handle, void* graph, Node node) {
  building = graph;
  static_cast<Graph*>(graph)->push_back(std::move(node));
  *handle = std::bit_cast<void*>(static_cast<Graph*>(graph)->condition << 32U | static_cast<Graph*>(graph)->size());
  return 0;
}

void run(const Graph& graph) {
  std::vector<bool> done(graph.size());
  const std::function<void(std::size_t)> visit = [&](std::size_t index) {
    if (done[index]) {
      return;
    }
    done[index] = true;
    const Node& node = graph[index];
    if (node.starts_beside && node.function->beside) {
      std::ranges::for_each(graph[*node.starts_beside].parents, visit);
    }
    for (const std::size_t parent : node.parents) {
      if (parent != node.starts_beside || !node.function->beside) {
        visit(parent);
      }
    }
    if (node.body.empty()) {
      node.on_device ? node.on_device->run() : node.work();
      return;
    }
    for (bool more = true; more && machine().conditions[node.body[0].condition]; more = node.repeats) {
      run(node.body[0]);
    }
  };
  for (std::size_t index = graph.size(); index-- > 0;) {
    visit(index);
  }
}

Work as_work(void* graph) {
  return [copy = *static_cast<Graph*>(graph)] { run(copy); };
}

/// It undoes the device's patches.
void upload(void* exec, void* stream) {
  static_cast<Graph*>(exec)->uploaded = true;
  for (const Node& node : *static_cast<Graph*>(exec)) {
    if (node.on_device) {
      machine().stream(stream).enqueue([node] { *node.on_device = *node.built; });
    }
  }
}

} // namespace

FAKE_API cuGraphCreate(void** graph, unsigned /*flags*/) {
  return enter(__func__, [&] { return create(graph, Graph()); });
}

FAKE_API cuGraphDestroy(void* graph) {
  return enter(__func__, [&] { return destroy<Graph>(graph); });
}

FAKE_API cuGraphAddKernelNode_v2(void** node, void* graph, void* const* /*parents*/, std::size_t /*count*/,
                                 const cuda::KernelNodeParams* params) {
  return enter(__func__, [&] {
    const Work work = bind_kernel(*params);
    return work ? add(node, graph,
                      {.work = work,
                       .function = static_cast<Function*>(params->function),
                       .built = std::make_shared<Patchable>(*params)})
                : kInvalidValue;
  });
}

FAKE_API cuGraphAddChildGraphNode(void** node, void* graph, void* const* /*parents*/, std::size_t /*count*/,
                                  void* child) {
  return enter(__func__, [&] { return add(node, graph, {as_work(child)}); });
}

FAKE_API cuGraphConditionalHandleCreate(std::uint64_t* condition, void* /*graph*/, void* /*context*/,
                                        unsigned /*initial*/, unsigned /*flags*/) {
  return enter(__func__, [&] {
    *condition = machine().conditions.size();
    return machine().conditions.push_back(false), 0;
  });
}

FAKE_API cuGraphAddNode_v2(void** node, void* graph, void* const* /*parents*/, const cuda::EdgeData* /*data*/,
                           std::size_t /*count*/, cuda::ConditionalNodeParams* params) {
  return enter(__func__, [&] {
    thread_local void* body = nullptr;
    Node made{.body = std::vector<Graph>(1), .repeats = params->type == cuda::kConditionWhile};
    made.body[0].condition = params->condition;
    body = made.body.data();
    params->bodies = &body;
    return add(node, graph, std::move(made));
  });
}

FAKE_API cuGraphAddDependencies_v2(void* graph, void* const* from, void* const* to, const cuda::EdgeData* data,
                                   std::size_t /*count*/) {
  return enter(__func__, [&] {
    Node& node = node_of(graph, *to);
    const std::size_t parent = index_of(*from);
    if (std::ranges::count(node.parents, parent) != 0) {
      return kInvalidValue;
    }
    node.parents.push_back(parent);
    node.starts_beside = data != nullptr ? parent : node.starts_beside;
    const bool kernels = node.function != nullptr && node_of(graph, *from).function != nullptr;
    return data == nullptr || (kernels && node.function->overlaps) ? 0 : kInvalidValue;
  });
}

FAKE_API cuGraphKernelNodeSetAttribute(void* handle, int which, void* value) {
  return enter(__func__, [&] {
    Node& node = node_of(building, handle);
    node.cooperative |= which == cuda::kLaunchCooperative;
    if (which == cuda::kLaunchDeviceUpdatable) {
      node.on_device = std::make_shared<Patchable>(*node.built);
      static_cast<cuda::DeviceUpdatable*>(value)->node = node.on_device.get();
    }
    return node.cooperative && node.on_device ? kInvalidValue : 0;
  });
}

FAKE_API cuGraphDebugDotPrint(void* graph, const char* path, unsigned /*flags*/) {
  std::ofstream file(path);
  file << "digraph {\n";
  const Graph& nodes = *static_cast<Graph*>(graph);
  for (std::size_t node = 0; node < nodes.size(); ++node) {
    for (const std::size_t parent : nodes[node].parents) {
      file << parent << " -> " << node << "\n";
    }
  }
  file << "}\n";
  return file ? 0 : kInvalidValue;
}

FAKE_API cuGraphInstantiateWithFlags(void** exec, void* graph, std::uint64_t /*flags*/) {
  return enter(__func__, [&] { return create(exec, *static_cast<Graph*>(graph)); });
}

FAKE_API cuGraphExecDestroy(void* exec) {
  return enter(__func__, [&] { return destroy<Graph>(exec); });
}

FAKE_API cuGraphExecKernelNodeSetParams_v2(void* exec, void* handle, const cuda::KernelNodeParams* params) {
  return enter(__func__, [&] {
    Node& node = node_of(exec, handle);
    const Work work = bind_kernel(*params);
    if (!work || node.function != params->function || node.on_device) {
      return kInvalidValue;
    }
    node.work = work;
    return 0;
  });
}

FAKE_API cuGraphExecChildGraphNodeSetParams(void* exec, void* handle, void* child) {
  return enter(__func__, [&] {
    Node& node = node_of(exec, handle);
    return node.function == nullptr ? (node.work = as_work(child), 0) : kInvalidValue;
  });
}

FAKE_API cuGraphUpload(void* exec, void* stream) {
  return enter(__func__, [&] { return upload(exec, stream), 0; });
}

FAKE_API cuGraphLaunch(void* exec, void* stream) {
  return enter(__func__, [&] {
    if (!static_cast<Graph*>(exec)->uploaded) {
      upload(exec, stream);
    }
    return machine().stream(stream).enqueue(as_work(exec)), 0;
  });
}

} // namespace ingot::fake
