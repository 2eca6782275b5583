#include "device/gpu/flow.hpp"

#include "device/gpu/function.hpp"

namespace ingot::device {
namespace {

static_assert(sizeof(DecideKernel::Decision) == 24 && DecideKernel::kMostTurns == 256, "the PTX has these numbers");

// All loops share one count of turns. That can only stop one sooner, and the host then starts it again.
constexpr const char* kDecidePtx = R"(
.version 8.4
.target sm_75
.address_size 64

.extern .func cudaGraphSetConditional(.param .b64 a, .param .b32 b);
.global .u32 turns;

.visible .entry ingot_decide(.param .align 8 .b8 decision[24]) {
  .reg .pred set, is_loop;
  .reg .b32 turn, truth;
  .reg .b64 flag, if_set, if_clear;
  .param .b64 which; .param .b32 value;
  ld.param.u64 flag, [decision]; ld.param.u64 if_set, [decision+8]; ld.param.u64 if_clear, [decision+16];
  setp.eq.u64 is_loop, if_set, if_clear; mov.u32 turn, 0; @is_loop atom.global.inc.u32 turn, [turns], 255;
  ld.global.u64 flag, [flag]; setp.ne.u64 set, flag, 0; setp.ne.and.u32 set, turn, 255, set;
  selp.b32 truth, 1, 0, set; st.param.b64 [which], if_set; st.param.b32 [value], truth;
  call cudaGraphSetConditional, (which, value);
  @is_loop ret;
  selp.b32 truth, 0, 1, set; st.param.b64 [which], if_clear; st.param.b32 [value], truth;
  call cudaGraphSetConditional, (which, value);
  ret;
}
)";

/// A branch is two nodes with opposite conditions, since CUDA has an `else` only from 12.8 on.
class GpuFlow final : public Graph {
public:
  GpuFlow(GpuDevice& device, std::span<const FlowNode> nodes)
      : device_(device), driver_(device.driver()), decide_(device.decide_kernel().handle()),
        graph_(device, driver_.graph_destroy), exec_(device, driver_.exec_destroy) {
    driver_.check(driver_.graph_create(graph_.out(), 0), "create a graph");
    std::vector<Chain> open{{graph_.get()}};
    for (const FlowNode& node : nodes) {
      add(node, nodes_.emplace_back(), open);
    }
    dump_graph(driver_, graph_.get());
    driver_.check(driver_.instantiate(exec_.out(), graph_.get(), 0), "instantiate a graph");
  }

  void update(std::size_t index, const Launch& /*before*/, const Launch& after) override {
    Node& node = nodes_[index];
    with_params(node, after, [&](const cuda::KernelNodeParams& params) {
      driver_.check(driver_.exec_set_kernel(exec_.get(), node.handle, &params), "patch a graph's kernel");
    });
  }

  void launch(Stream stream) override { driver_.check(driver_.exec_launch(exec_.get(), stream), "launch a graph"); }

private:
  struct Node {
    cuda::Handle handle = nullptr;
    DecideKernel::Decision decision;
  };
  /// A graph, or the body of a conditional node, that is being filled.
  struct Chain {
    cuda::Handle graph = nullptr;
    DecideKernel::Decision decision; ///< that leads here
    cuda::Handle last = nullptr;
    bool last_is_launch = false;
  };

  template <class Use> void with_params(Node& node, const Launch& launch, Use use) {
    if (launch.kind != Launch::Kind::nothing) {
      use(KernelCall(device_, launch).node());
      return;
    }
    node.decision.flag = launch.args[0];
    void* parameter = &node.decision;
    use(cuda::KernelNodeParams{decide_, {1, 1, 1}, {1, 1, 1}, 0, &parameter});
  }

  void add(const FlowNode& given, Node& node, std::vector<Chain>& open) {
    using Kind = FlowNode::Kind;
    const DecideKernel::Decision around = open.back().decision;
    if (given.kind == Kind::branch || given.kind == Kind::loop) {
      node.decision.if_set = new_condition(open.back());
      node.decision.if_clear = given.kind == Kind::loop ? node.decision.if_set : new_condition(open.back());
    } else if (given.kind == Kind::end) {
      node.decision = around;
    }
    if (given.kind == Kind::launch || !given.launch.args.empty()) {
      with_params(node, given.launch, [&](const cuda::KernelNodeParams& params) {
        driver_.check(driver_.graph_add_kernel(&node.handle, open.back().graph, nullptr, 0, &params),
                      "add a kernel to a graph");
      });
      append(open.back(), node.handle, given.kind == Kind::launch, given.launch.overlap == Launch::Overlap::any);
    }
    if (given.kind == Kind::otherwise || given.kind == Kind::end) {
      open.pop_back();
    }
    if (given.kind == Kind::otherwise) {
      open.push_back({add_conditional(open.back(), around.if_clear, cuda::kConditionIf), around});
    } else if (given.kind == Kind::branch || given.kind == Kind::loop) {
      const int type = given.kind == Kind::loop ? cuda::kConditionWhile : cuda::kConditionIf;
      open.push_back({add_conditional(open.back(), node.decision.if_set, type), node.decision});
    }
  }

  std::uint64_t new_condition(const Chain& chain) {
    std::uint64_t condition = 0;
    driver_.check(driver_.graph_condition(&condition, chain.graph, device_.context(), 0, 0), "create a condition");
    return condition;
  }

  /// Gives its body.
  cuda::Handle add_conditional(Chain& chain, std::uint64_t condition, int type) {
    cuda::ConditionalNodeParams params{.condition = condition, .type = type, .context = device_.context()};
    cuda::Handle handle = nullptr;
    driver_.check(driver_.graph_add_conditional(&handle, chain.graph, nullptr, nullptr, 0, &params),
                  "add a conditional node to a graph");
    append(chain, handle, false, false);
    return *params.bodies;
  }

  void append(Chain& chain, cuda::Handle node, bool is_launch, bool starts_early) {
    if (chain.last != nullptr) {
      const cuda::EdgeData* data = starts_early && chain.last_is_launch ? &cuda::kProgrammaticEdge : nullptr;
      driver_.check(driver_.graph_add_edges(chain.graph, &chain.last, &node, data, 1), "add an edge to a graph");
    }
    chain.last = node;
    chain.last_is_launch = is_launch;
  }

  GpuDevice& device_;
  const Driver& driver_;
  cuda::Handle decide_;
  GpuHandle graph_; ///< kept because its nodes name those of the executable
  GpuHandle exec_;
  std::vector<Node> nodes_;
};

} // namespace

DecideKernel::DecideKernel(GpuDevice& device) : module_(device, device.driver().module_unload) {
  const Driver& driver = device.driver();
  driver.check(driver.module_load(module_.out(), kDecidePtx), "load the kernel that decides branches");
  driver.check(driver.module_function(&function_, module_.get(), "ingot_decide"), "find kernel", "ingot_decide");
}

std::unique_ptr<Graph> GpuDevice::build_flow(std::span<const FlowNode> nodes) {
  return std::make_unique<GpuFlow>(*this, nodes);
}

} // namespace ingot::device
