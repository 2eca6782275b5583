#include "comm/nccl_calls.hpp"

namespace ingot::comm {
namespace {

namespace nccl = library::nccl;

/// Only for the dtypes that a verified plan reduces.
int type_of(DType dtype) {
  switch (dtype) {
  case DType::int8:
    return nccl::kInt8;
  case DType::int32:
    return nccl::kInt32;
  case DType::uint32:
    return nccl::kUint32;
  case DType::int64:
    return nccl::kInt64;
  case DType::uint64:
    return nccl::kUint64;
  case DType::float16:
    return nccl::kFloat16;
  case DType::bfloat16:
    return nccl::kBFloat16;
  case DType::float32:
    return nccl::kFloat32;
  case DType::float64:
    return nccl::kFloat64;
  default:
    return nccl::kUint8;
  }
}

int op_of(Reduction reduction) {
  constexpr std::array kOps{nccl::kSum, nccl::kAverage, nccl::kProduct, nccl::kMin, nccl::kMax};
  return kOps[static_cast<std::size_t>(reduction)];
}

bool is_error(int result) { return result != nccl::kSuccess && result != nccl::kInProgress; }

/// One send and one receive for each rank, this one too.
int exchange(const nccl::Api& api, const Collective& collective, void* handle, device::Stream stream) {
  auto [dtype, from, to, sent, received] = collective.transfers[0];
  int result = nccl::kSuccess;
  for (std::size_t peer = 0; peer < collective.send_counts.size() && !is_error(result); ++peer) {
    const auto out = static_cast<std::size_t>(collective.send_counts[peer] * size_of(dtype));
    const auto in = static_cast<std::size_t>(collective.receive_counts[peer] * size_of(dtype));
    if (out != 0) {
      result = api.send(from, out, nccl::kUint8, static_cast<int>(peer), handle, stream);
    }
    if (in != 0 && !is_error(result)) {
      result = api.receive(to, in, nccl::kUint8, static_cast<int>(peer), handle, stream);
    }
    from += out;
    to += in;
  }
  return result;
}

/// What is only moved goes as bytes, so any dtype will do.
int transfer(const nccl::Api& api, const CollectiveStep& step, const Collective::Transfer& one, int op, void* handle,
             device::Stream stream) {
  const auto count = static_cast<std::size_t>(std::min(one.send_count, one.receive_count));
  const std::size_t bytes = count * static_cast<std::size_t>(size_of(one.dtype));
  const auto root = static_cast<int>(step.root);
  switch (step.kind) {
  case CollectiveKind::all_reduce:
    return api.all_reduce(one.send, one.receive, count, type_of(one.dtype), op, handle, stream);
  case CollectiveKind::reduce:
    return api.reduce(one.send, one.receive, count, type_of(one.dtype), op, root, handle, stream);
  case CollectiveKind::reduce_scatter:
    return api.reduce_scatter(one.send, one.receive, count, type_of(one.dtype), op, handle, stream);
  case CollectiveKind::all_gather:
    return api.all_gather(one.send, one.receive, bytes, nccl::kUint8, handle, stream);
  default:
    return api.broadcast(one.send, one.receive, bytes, nccl::kUint8, root, handle, stream);
  }
}

} // namespace

int create_premul_sum(const nccl::Api& api, const Collective& collective, void* handle, int& op) {
  const DType dtype = collective.transfers[0].dtype;
  if (!collective.factor) {
    return api.premul_create(&op, collective.factor_data, type_of(dtype), nccl::kScalarOnDevice, handle);
  }
  // NCCL reads a scalar of the data's own type: given a float, bfloat16 would get its low half, which for 0.5 is zero.
  const ParamType type = dtype == DType::float16    ? ParamType::f16
                         : dtype == DType::bfloat16 ? ParamType::bf16
                         : dtype == DType::float32  ? ParamType::f32
                                                    : ParamType::f64;
  std::uint64_t scalar = device::float_argument(type, *collective.factor);
  return api.premul_create(&op, &scalar, type_of(dtype), nccl::kScalarOnHost, handle);
}

int enqueue(const nccl::Api& api, const Collective& collective, std::optional<int> premul_sum, void* handle,
            device::Stream stream) {
  const CollectiveStep& step = *collective.step;
  int result = api.group_start();
  if (is_error(result)) {
    return result;
  }
  for (const Collective::Transfer& one : collective.transfers) {
    if (step.kind == CollectiveKind::all_to_all) {
      result = exchange(api, collective, handle, stream);
    } else if (one.send_count != 0 && !is_error(result)) {
      result = transfer(api, step, one, premul_sum.value_or(op_of(step.reduction)), handle, stream);
    }
  }
  // A group that is left open would swallow the thread's later calls.
  const int ended = api.group_end();
  return is_error(result) ? result : ended;
}

} // namespace ingot::comm
