#include "run/bindings.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "library/cublaslt.hpp"

namespace ingot::run {

using device::Launch;

std::int64_t reach_bytes(std::span<const std::int64_t> sizes, std::span<const std::int64_t> strides,
                         std::int64_t item) {
  std::int64_t total = item;
  for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
    std::int64_t reach = 0;
    if (sizes[axis] < 1 || strides[axis] < 0 || __builtin_mul_overflow(sizes[axis] - 1, strides[axis], &reach) ||
        __builtin_mul_overflow(reach, item, &reach) || __builtin_add_overflow(total, reach, &total)) {
      return -1;
    }
  }
  return total;
}

bool use_routine(std::shared_ptr<const device::Routine> routine, std::span<const std::uint64_t> args, Launch& launch) {
  launch.routine = std::move(routine);
  if (launch.routine) {
    launch.kind = Launch::Kind::library;
    launch.args.assign(args.begin(), args.end());
  }
  return launch.routine != nullptr;
}

Bindings::Bindings(const Program& program, device::Device& device)
    : program_(program), device_(device), values_(program.variant.exprs, program.variant.symbols.size()),
      slots_(program.schedule.slots.size()), segments_(program.segments.size()) {
  for (std::size_t i = 0; i < segments_.size(); ++i) {
    segments_[i].lanes = program.variant.lanes;
    segments_[i].launches.resize(program.segments[i].nodes.size());
    segments_[i].made_at.resize(program.segments[i].nodes.size());
  }
}

std::byte* Bindings::address(const Operand& operand, std::int64_t bytes, const device::Extent& buffer) const {
  if (bytes == 0) {
    return buffer.data;
  }
  const std::int64_t offset = values_.integer(operand.offset);
  if (bytes < 0 || offset < 0 || offset > buffer.bytes || bytes > buffer.bytes - offset) {
    fail(Fault::package, "expected ", bytes, " bytes at offset ", offset, " to lie inside buffer ", operand.buffer,
         ", which has ", buffer.bytes);
  }
  return buffer.data + offset;
}

std::uint64_t Bindings::size_key(std::size_t segment) const {
  std::uint64_t key = 0;
  const auto add = [&](std::uint32_t symbol) {
    key = extend_hash(key, ~static_cast<std::uint64_t>(values_.symbol(symbol)));
  };
  std::ranges::for_each(program_.segments[segment].symbols, add);
  if (program_.segments[segment].crowded) {
    std::ranges::for_each(program_.crowded_symbols, add);
  }
  return key;
}

void Bindings::bind(std::size_t segment) {
  bind_head(segment);
  bind_part(segment, {program_.schedule.segments[segment].head, segments_[segment].whole().end},
            segments_[segment].stale);
}

void Bindings::bind_head(std::size_t segment) {
  if (changed_.meets(changed_)) {
    for (BoundSegment& other : segments_) {
      other.stale_head |= changed_;
      other.stale |= changed_;
    }
    changed_ = {};
  }
  bind_part(segment, {0, program_.schedule.segments[segment].head}, segments_[segment].stale_head);
}

void Bindings::bind_part(std::size_t segment, Part part, Sources& stale) {
  if (!stale.meets(stale)) {
    return;
  }
  BoundSegment& bound = segments_[segment];
  const schedule::Segment& steps = program_.schedule.segments[segment];
  const std::vector<Sources>& sources = program_.segments[segment].nodes;
  ++bound.clock;
  for (std::size_t node = part.begin; node < part.end; ++node) {
    if (sources[node].meets(stale)) {
      try {
        bound.made_at[node] = bound.clock;
        Launch& launch = bound.launches[node];
        bind_step(*steps.steps[node], steps.workspaces[node], launch);
        // A user's kernel may count on everything being done but the launch that came before it in eager.
        if (launch.overlap == Launch::Overlap::previous &&
            !(steps.follows[node] && launch.function->kernel().pdl_follows &&
              bound.launches[node - 1].kind == Launch::Kind::kernel)) {
          launch.overlap = Launch::Overlap::none;
        }
      } catch (const Error& error) {
        fail(error.fault(), describe(*steps.steps[node]), ": ", error.what());
      }
    }
  }
  stale = {};
}

void Bindings::bind_step(const Step& step, std::uint32_t workspace, Launch& launch) const {
  // Cleared whole, so that records of the same launch compare equal. The vectors keep their memory.
  launch.kind = Launch::Kind::nothing;
  launch.overlap = Launch::Overlap::none;
  launch.grid = {};
  launch.shared = 0;
  launch.function = nullptr;
  launch.routine.reset();
  launch.args.clear();
  launch.maps.clear();
  launch.bounds.clear();

  if (const auto* fill = std::get_if<FillStep>(&step.action)) {
    if (const std::int64_t bytes = values_.integer(fill->bytes); bytes != 0) {
      launch.args = {device::to_word(address(step.operands[0], bytes)), static_cast<std::uint64_t>(bytes), fill->value};
      launch.kind = Launch::Kind::fill;
    }
    return;
  }
  if (const auto* copy = std::get_if<CopyStep>(&step.action)) {
    if (const std::int64_t bytes = values_.integer(copy->bytes); bytes != 0) {
      launch.args = {device::to_word(address(step.operands[1], bytes)),
                     device::to_word(address(step.operands[0], bytes)), static_cast<std::uint64_t>(bytes)};
      launch.kind = Launch::Kind::copy;
    }
    return;
  }
  const char* wanted = nullptr;
  for (const Alternative& alternative : std::get<LaunchStep>(step.action).alternatives) {
    if (alternative.when && !values_.holds(*alternative.when)) {
      continue;
    }
    if (const auto* kernel = std::get_if<KernelLaunch>(&alternative.call)) {
      bind_kernel(step, *kernel, launch);
      return;
    }
    const auto* matmul = std::get_if<MatmulCall>(&alternative.call);
    if (matmul != nullptr ? bind_matmul(step, *matmul, workspace, launch)
                          : bind_cudnn(step, std::get<CudnnCall>(alternative.call), workspace, launch)) {
      return;
    }
    wanted = matmul != nullptr ? "cuBLASLt" : "cuDNN";
  }
  if (wanted != nullptr) {
    fail(Fault::device, "it needs ", wanted, ", which was not found or has no algorithm for these sizes");
  }
  fail(Fault::input, "none of its kernels covers these sizes");
}

void Bindings::bind_kernel(const Step& step, const KernelLaunch& call, Launch& launch) const {
  const device::Function& function = *program_.functions[call.kernel];
  const Kernel& kernel = function.kernel();
  set_grid(launch, function,
           {values_.integer(call.grid[0]), values_.integer(call.grid[1]), values_.integer(call.grid[2])});
  if (launch.kind == Launch::Kind::nothing) {
    return;
  }
  const bool bounded = device_.is_host();
  launch.args.resize(call.args.size());
  launch.bounds.resize(bounded ? call.args.size() : 0);
  for (std::size_t i = 0; i < call.args.size(); ++i) {
    const std::uint32_t index = call.args[i].index;
    switch (call.args[i].kind) {
    case KernelArg::Kind::null:
      launch.args[i] = i + 1 == call.args.size() && !kernel.checks.empty() ? report_ : 0;
      break;
    case KernelArg::Kind::operand:
      launch.args[i] = pointer(step.operands[index]);
      if (bounded) {
        launch.bounds[i] = slots_[step.operands[index].buffer];
      }
      break;
    case KernelArg::Kind::value:
      launch.args[i] = is_floating(kernel.params[i]) ? device::float_argument(kernel.params[i], values_.real(index))
                                                     : device::integer_argument(kernel, i, values_.integer(index));
      break;
    case KernelArg::Kind::tensor_map: {
      const TensorMap& map = call.tensor_maps[index];
      device::TensorMapShape shape{&map, device::to_address(pointer(step.operands[map.operand]))};
      for (std::size_t axis = 0; axis < map.sizes.size(); ++axis) {
        shape.sizes[axis] = values_.integer(map.sizes[axis]);
        shape.strides[axis] = values_.integer(map.strides[axis]);
      }
      auto& last = encoded_[&map];
      if (last.first != shape) {
        last = {shape, device_.encode(shape)};
      }
      launch.args[i] = launch.maps.size();
      launch.maps.push_back(last.second);
    }
    }
  }
}

bool Bindings::bind_matmul(const Step& step, const MatmulCall& call, std::uint32_t workspace, Launch& launch) const {
  library::MatmulShape shape{.batch = values_.integer(call.batch),
                             .m = values_.integer(call.m),
                             .n = values_.integer(call.n),
                             .k = values_.integer(call.k),
                             .dtype = call.dtype,
                             .tf32 = call.tf32,
                             .bias = call.bias.has_value(),
                             .relu = call.activation == Activation::relu,
                             .alpha = std::bit_cast<std::uint64_t>(call.alpha),
                             .beta = std::bit_cast<std::uint64_t>(call.c ? call.beta : 0.0)};
  if (shape.batch == 0 || shape.m == 0 || shape.n == 0) {
    return true;
  }
  if (workspace == schedule::kNoSlot || shape.k == 0) {
    return false;
  }
  const std::int64_t item = size_of(call.dtype);
  const std::array matrices{&call.a, &call.b, call.c ? &*call.c : &call.out, &call.out};
  std::array<std::uint64_t, library::kMatmulArgs> args{};
  for (std::size_t i = 0; i < matrices.size(); ++i) {
    std::ranges::transform(matrices[i]->strides, shape.strides[i].begin(),
                           [&](ExprId stride) { return values_.integer(stride); });
    const std::array sizes{shape.batch, i == library::kB ? shape.k : shape.m, i == library::kA ? shape.k : shape.n};
    args[i] = device::to_word(address(step.operands[matrices[i]->operand], reach_bytes(sizes, shape.strides[i], item)));
  }
  if (call.bias) {
    const std::int64_t bytes = reach_bytes(std::array{shape.n}, std::array{std::int64_t{1}}, item);
    args[library::kBias] = device::to_word(address(step.operands[*call.bias], bytes));
  }
  args[library::kWorkspace] = device::to_word(slots_[workspace].data);
  for (std::size_t i = 0; i < shape.alignments.size(); ++i) {
    shape.alignments[i] = 1U << std::countr_zero(args[i] | 16U);
  }
  return use_routine(library::find_matmul(device_, shape), args, launch);
}

} // namespace ingot::run
