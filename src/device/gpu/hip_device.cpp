// Where an AMD GPU differs from the rest of the back end.

#include "device/gpu/hip_device.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "device/gpu/code_object.hpp"
#include "device/gpu/function.hpp"
#include "device/gpu/hip_driver.hpp"

namespace ingot::device {
namespace {

/// Launches in program order. HIP takes new memory for the arguments of each patched node, and keeps it as
/// long as the graph, so patching for every new size would not be bounded.
class FixedGraph final : public Graph {
public:
  FixedGraph(GpuDevice& device, std::span<const Launch> launches)
      : driver_(device.driver()), graph_(device, driver_.graph_destroy), exec_(device, driver_.exec_destroy) {
    driver_.check(driver_.graph_create(graph_.out(), 0), "create a graph");
    cuda::Handle last = nullptr;
    for (const Launch& launch : launches) {
      last = add_node(device, launch, last);
    }
    dump_graph(driver_, graph_.get());
    driver_.check(driver_.instantiate(exec_.out(), graph_.get(), 0), "instantiate a graph");
  }

  void update(std::size_t /*node*/, const Launch& /*before*/, const Launch& /*after*/) override {
    fail(Fault::internal, "a HIP graph can't be patched");
  }
  void launch(Stream stream) override { driver_.check(driver_.exec_launch(exec_.get(), stream), "launch a graph"); }

private:
  cuda::Handle add_node(GpuDevice& device, const Launch& launch, cuda::Handle parent) {
    const hip::Api& api = hip::api();
    const std::size_t parents = parent != nullptr ? 1 : 0;
    const auto& args = launch.args;
    cuda::Handle node = nullptr;
    cuda::Result result = cuda::kSuccess;
    if (launch.kind == Launch::Kind::fill) {
      const hip::FillNode fill{
          .to = to_address(args[0]), .pitch = args[1], .value = static_cast<unsigned>(args[2]), .width = args[1]};
      result = api.add_fill(&node, graph_.get(), &parent, parents, &fill);
    } else if (launch.kind == Launch::Kind::copy) {
      result = api.add_copy(&node, graph_.get(), &parent, parents, to_address(args[0]), to_address(args[1]), args[2],
                            hip::kCopyDefault);
    } else {
      const cuda::KernelNodeParams call = KernelCall(device, launch).node();
      const hip::KernelNode kernel{call.block, nullptr, call.function, call.grid, call.parameters, call.shared};
      result = api.add_kernel(&node, graph_.get(), &parent, parents, &kernel);
    }
    driver_.check(result, "add a step to a graph");
    return node;
  }

  const Driver& driver_;
  GpuHandle graph_;
  GpuHandle exec_;
};

/// The runtime's own kernels are PTX, so fills and copies are HIP's.
class HipDevice final : public GpuDevice {
public:
  using GpuDevice::GpuDevice;

  bool reads_late(const std::byte* host) override {
    hip::PointerAttributes found;
    driver().check(hip::api().pointer_attributes(&found, host), "query an address");
    return found.type != 0;
  }

  std::unique_ptr<Function> load(const Kernel& kernel, std::span<const std::byte> binary) override {
    check_code(kernel, read_code_object(binary, kernel.name));
    // HIP counts an axis in threads, in 32 bits.
    const std::int64_t max_blocks =
        std::min<std::int64_t>(UINT32_MAX / std::max(kernel.threads, 1U), Function::kMaxBlocks);
    return std::make_unique<GpuFunction>(*this, kernel, binary, max_blocks);
  }

  void launch(const Launch& launch, Stream stream) override {
    const auto& args = launch.args;
    if (launch.kind == Launch::Kind::fill) {
      driver().check(hip::api().fill(to_address(args[0]), static_cast<int>(args[2]), args[1], stream), "fill memory");
    } else if (launch.kind == Launch::Kind::copy) {
      copy({to_address(args[0]), to_address(args[1]), static_cast<std::int64_t>(args[2])}, stream);
    } else {
      GpuDevice::launch(launch, stream);
    }
  }

  void copy_many(std::span<const CopyRange> ranges, Stream stream) override {
    for (const CopyRange& range : ranges) {
      copy(range, stream);
    }
  }

  void copy_strided(const View& to, const View& from, Stream stream) override {
    if (to.elements() == 0) {
      return;
    }
    StridedCopy plan(to, from);
    std::span axes = std::span(plan.axes).first(plan.rank);
    std::int64_t width = plan.unit;
    if (axes[0].to == width && axes[0].from == width) {
      width *= axes[0].size;
      axes = axes.subspan(1);
    }
    // One call copies the longest axis that HIP can take as rows.
    const auto length = [&](const StridedCopy::Axis& axis) {
      return std::min(axis.to, axis.from) >= width && std::max(axis.to, axis.from) <= INT32_MAX ? axis.size : 0;
    };
    StridedCopy::Axis rows{1, width, width};
    if (const auto longest = std::ranges::max_element(axes, {}, length);
        longest != axes.end() && length(*longest) != 0) {
      rows = std::exchange(*longest, axes.front());
      axes = axes.subspan(1);
    }
    copy_rows({plan.to, plan.from, width}, rows, axes, stream);
  }

  void warm_up() override {}
  [[nodiscard]] bool patches_graphs() const override { return false; }
  EncodedTensorMap encode(const TensorMapShape& /*shape*/) override {
    fail(Fault::package, "device ", info().name, " has no tensor maps");
  }
  std::unique_ptr<Graph> build_graph(std::span<const Launch> nodes, std::span<const Edge> /*edges*/,
                                     Patcher /*patcher*/, Stream /*stream*/) override {
    return std::make_unique<FixedGraph>(*this, nodes);
  }

private:
  // HIP reads as many arguments as the code takes, and checks none.
  void check_code(const Kernel& kernel, const KernelMetadata& code) const {
    if (code.parameters.size() != kernel.params.size()) {
      fail(Fault::package, "kernel '", kernel.name, "': expected ", kernel.params.size(),
           " parameters, but its code takes ", code.parameters.size());
    }
    for (std::size_t i = 0; i < code.parameters.size(); ++i) {
      check_parameter(kernel, i, code.parameters[i]);
    }
    if (code.wave_size != info().wave_size) {
      fail(Fault::package, "kernel '", kernel.name, "' is built for waves of ", code.wave_size,
           " threads, but those of ", info().name, " have ", info().wave_size);
    }
    if (kernel.cluster != 1) {
      fail(Fault::package, "kernel '", kernel.name, "' needs clusters of ", kernel.cluster, " blocks, which ",
           info().name, " lacks");
    }
  }

  /// Copies `rows` of the range, for each index of the `outer` axes.
  void copy_rows(const CopyRange& row, const StridedCopy::Axis& rows, std::span<const StridedCopy::Axis> outer,
                 Stream stream) {
    if (!outer.empty()) {
      const StridedCopy::Axis& axis = outer.back();
      for (std::int64_t i = 0; i < axis.size; ++i) {
        copy_rows({row.to + (i * axis.to), row.from + (i * axis.from), row.bytes}, rows, outer.first(outer.size() - 1),
                  stream);
      }
    } else if (rows.size == 1) {
      copy(row, stream);
    } else {
      const auto size = [](std::int64_t number) { return static_cast<std::size_t>(number); };
      driver().check(hip::api().copy_rows(row.to, size(rows.to), row.from, size(rows.from), size(row.bytes),
                                          size(rows.size), hip::kCopyDefault, stream),
                     "copy memory");
    }
  }
};

} // namespace

std::unique_ptr<GpuDevice> make_hip_device(const Driver& driver, const Info& info) {
  return std::make_unique<HipDevice>(driver, info);
}

} // namespace ingot::device
