#include "python/native_kernel.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/error.hpp"
#include "python/signals.hpp"

namespace ingot::python {

Operand tensor_operand(void* tensor) {
  const TorchAbi& torch = TorchAbi::get();
  Operand operand{0, tensor};
  void* data = nullptr;
  check_torch(torch.tensor_data(tensor, &data) | torch.tensor_dtype(tensor, &operand.dtype) |
                  torch.tensor_device_type(tensor, &operand.device_type) |
                  torch.tensor_device_index(tensor, &operand.device_index),
              "read a tensor");
  operand.word = device::to_word(data);
  return operand;
}

void check_axes(std::size_t axes) {
  if (axes == 0 || axes > 3) {
    fail(Fault::input, "expected a grid of 1 to 3 axes, got ", axes);
  }
}

NativeKernel::NativeKernel(device::Device& device, const Kernel& kernel, std::span<const std::byte> binary,
                           std::vector<Assumption> assumptions, std::vector<Source> sources)
    : device_(device), device_type_(torch_.constant(device.is_host() ? "device_type_cpu" : "device_type_cuda")),
      assumptions_(std::move(assumptions)), sources_(std::move(sources)) {
  const auto known = [&](const Source& source) { return source.argument < std::ssize(assumptions_); };
  if (sources_.size() != kernel.params.size() || !std::ranges::all_of(sources_, known)) {
    fail(Fault::argument, "kernel '", kernel.name, "': expected a source for each of its parameters");
  }
  const device::Scope scope(device_);
  function_ = device_.load(kernel, binary);
}

bool NativeKernel::accepts(std::span<const Operand> operands) const {
  return std::ranges::equal(operands, assumptions_, [&](const Operand& operand, const Assumption& assumed) {
    if ((operand.word & (assumed.multiple - 1)) != 0) {
      return false;
    }
    if (operand.tensor == nullptr) {
      const auto value = static_cast<std::int64_t>(operand.word);
      return assumed.low <= value && value <= assumed.high;
    }
    return operand.dtype == assumed.dtype && operand.device_type == device_type_ &&
           (device_.is_host() || operand.device_index == device_.info().id.index);
  });
}

void NativeKernel::launch(std::array<std::int64_t, 3> grid, std::span<const Operand> operands) const {
  // Its vectors keep their memory from call to call.
  thread_local device::Launch record;
  device::Launch& launch = record;
  set_grid(launch, *function_, grid);
  if (launch.kind == device::Launch::Kind::nothing) {
    return;
  }
  launch.args.assign(sources_.size(), 0);
  launch.bounds.assign(device_.is_host() ? sources_.size() : 0, {});
  // PyTorch's allocator keeps freed memory for later work on the same stream, so these need not outlive the kernel.
  std::vector<TorchHandle> workspaces;
  for (std::size_t i = 0; i < sources_.size(); ++i) {
    const Source& source = sources_[i];
    if (source.bytes_per_program != 0) {
      std::int64_t bytes = 0;
      if (__builtin_mul_overflow(grid[0] * grid[1] * grid[2], source.bytes_per_program, &bytes)) {
        fail(Fault::input, "kernel '", function_->kernel().name, "': the grid is too large for its workspace");
      }
      workspaces.push_back(workspace(bytes, launch.args[i]));
    } else if (source.argument >= 0) {
      const auto index = static_cast<std::size_t>(source.argument);
      const Operand& operand = operands[index];
      const ParamType type = function_->kernel().params[i];
      launch.args[i] =
          is_floating(type) ? device::float_argument(type, std::bit_cast<double>(operand.word)) : operand.word;
      if (operand.tensor != nullptr && device_.is_host()) {
        launch.bounds[i] = storage(operand, assumptions_[index]);
      }
    }
  }
  void* stream = device_.is_host() ? nullptr : torch_.current_stream(device_.info().id.index);
  const Interruptible interruptible(poll_ctrl_c);
  const device::Scope scope(device_);
  device_.launch(launch, stream);
}

TorchHandle NativeKernel::workspace(std::int64_t bytes, std::uint64_t& address) const {
  static const std::int32_t kBytes = torch_.constant("dtype_uint8");
  const std::int64_t stride = 1;
  void* tensor = nullptr;
  check_torch(torch_.tensor_new(1, &bytes, &stride, kBytes, device_type_, device_.info().id.index, &tensor),
              "allocate a kernel's workspace");
  TorchHandle owner(tensor, torch_.tensor_delete);
  void* data = nullptr;
  check_torch(torch_.tensor_data(tensor, &data), "read a tensor");
  address = device::to_word(data);
  return owner;
}

// A kernel may reach all of the memory behind a view. PyTorch gives a view with no elements no address.
device::Extent NativeKernel::storage(const Operand& operand, const Assumption& assumption) const {
  if (operand.word == 0) {
    return {};
  }
  std::int64_t offset = 0;
  std::int64_t bytes = 0;
  check_torch(torch_.tensor_offset(operand.tensor, &offset) | torch_.storage_bytes(operand.tensor, &bytes),
              "read a tensor");
  return {device::to_address(operand.word) - (offset * assumption.item_bytes), bytes};
}

} // namespace ingot::python
