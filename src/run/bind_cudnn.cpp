#include <algorithm>

#include "library/cudnn.hpp"
#include "run/bindings.hpp"

namespace ingot::run {

bool Bindings::bind_cudnn(const Step& step, const CudnnCall& call, std::uint32_t workspace,
                          device::Launch& launch) const {
  library::CudnnShape shape{.kind = call.kind,
                            .dtype = call.dtype,
                            .rank = call.tensors.back().sizes.size(),
                            .causal = call.causal,
                            .scale = std::bit_cast<std::uint32_t>(static_cast<float>(call.scale)),
                            .stride = call.stride,
                            .padding = call.padding,
                            .dilation = call.dilation};
  std::array<std::uint64_t, library::kCudnnTensors + 1> args{};
  for (std::size_t i = 0; i < call.tensors.size(); ++i) {
    const LibraryTensor& given = call.tensors[i];
    library::CudnnTensor& tensor = shape.tensors[i];
    if (given.sizes.empty()) {
      continue;
    }
    const auto value = [&](ExprId id) { return values_.integer(id); };
    std::ranges::transform(given.sizes, tensor.sizes.begin(), value);
    std::ranges::transform(given.strides, tensor.strides.begin(), value);
    const auto sizes = std::span(tensor.sizes).first(shape.rank);
    // The library takes nothing empty, and no stride of 0.
    if (std::ranges::count(sizes, 0) != 0 || std::ranges::count(std::span(tensor.strides).first(shape.rank), 0) != 0) {
      return false;
    }
    const std::int64_t bytes = reach_bytes(sizes, tensor.strides, size_of(call.dtype));
    args[i] = device::to_word(address(step.operands[given.operand], bytes));
    tensor.alignment = std::int64_t{1} << std::countr_zero(args[i] | 16U);
  }
  if (workspace == schedule::kNoSlot) {
    return false;
  }
  args.back() = device::to_word(slots_[workspace].data);
  return use_routine(library::find_cudnn(device_, shape), args, launch);
}

} // namespace ingot::run
