#include "triton_backend/exchange.hpp"

#include <algorithm>

#include "device/registry.hpp"
#include "run/tensor.hpp"

namespace ingot::triton {
namespace {

/// In and out, as the server's functions take them: the memory that is preferred, and then the one that was given.
struct Where {
  explicit Where(device::Id id)
      : type(id.kind == device::Kind::cuda ? TRITONSERVER_MEMORY_GPU : TRITONSERVER_MEMORY_CPU), index(id.index) {}
  [[nodiscard]] device::Id id() const {
    return type == TRITONSERVER_MEMORY_GPU ? device::Id{device::Kind::cuda, static_cast<int>(index)} : device::Id{};
  }

  TRITONSERVER_MemoryType type;
  std::int64_t index;
};

/// One side is on the host, and the other on that device.
void copy_now(device::Id id, const device::CopyRange& range) {
  device::Device& device = device::open(id);
  const device::Scope scope(device);
  const device::Stream stream = device.background().stream;
  device.copy(range, stream);
  device.synchronize(stream);
}

} // namespace

void Exchange::read() {
  check(TRITONBACKEND_ResponseNew(&response_, handle_));
  std::uint32_t count = 0;
  check(TRITONBACKEND_RequestInputCount(handle_, &count));
  std::vector<serve::NamedTensor> tensors;
  for (std::uint32_t index = 0; index < count; ++index) {
    TRITONBACKEND_Input* input = nullptr;
    check(TRITONBACKEND_RequestInputByIndex(handle_, index, &input));
    tensors.push_back(read_input(input));
  }
  check(TRITONBACKEND_RequestOutputCount(handle_, &count));
  for (std::uint32_t index = 0; index < count; ++index) {
    const char* name = nullptr;
    check(TRITONBACKEND_RequestOutputName(handle_, index, &name));
    wanted_.push_back(interface_.find_output(name));
  }
  values_ = interface_.bind(tensors);
  request_.inputs = values_;
  request_.place = [this](std::size_t index, ingot_tensor& output) { place(index, output); };
}

std::span<const std::int64_t> Exchange::own_shape(std::string_view name, std::span<const std::int64_t> shape) const {
  if (first_ == FirstAxis::added && (shape.empty() || shape.front() != 1)) {
    fail(Fault::input, "input '", name, "': expected a first axis of size 1, before the model's own, got ",
         print_shape(shape));
  }
  shape = shape.subspan(first_ == FirstAxis::added ? 1 : 0);
  const auto port = std::ranges::find(interface_.inputs(), name, &serve::Port::name);
  const bool widened = port != interface_.inputs().end() && port->shape.size() + 1 == shape.size() && shape.back() == 1;
  return shape.first(shape.size() - (widened ? 1 : 0));
}

serve::NamedTensor Exchange::read_input(TRITONBACKEND_Input* input) {
  const char* name = nullptr;
  TRITONSERVER_DataType datatype = TRITONSERVER_TYPE_INVALID;
  const std::int64_t* sizes = nullptr;
  std::uint32_t rank = 0;
  std::uint32_t pieces = 0;
  check(TRITONBACKEND_InputProperties(input, &name, &datatype, &sizes, &rank, nullptr, &pieces));
  const std::span shape = own_shape(name, {sizes, rank});
  rows_ = first_ == FirstAxis::plain ? 1 : static_cast<std::uint64_t>(sizes[0]);
  const std::optional<DType> dtype = serve::dtype_of(TRITONSERVER_DataTypeString(datatype));
  if (!dtype || std::ranges::any_of(shape, [](std::int64_t size) { return size < 0; })) {
    fail(Fault::input, "input '", name, "': expected a tensor of numbers, got ", TRITONSERVER_DataTypeString(datatype),
         print_shape(shape));
  }
  device::row_major_strides(shape); // It refuses more elements than memory holds.
  ingot_tensor tensor{
      nullptr, {INGOT_DEVICE_CPU, 0}, static_cast<std::int32_t>(shape.size()), run::to_api(*dtype), shape.data()};

  std::vector<Buffer> buffers;
  std::int64_t total = 0;
  for (std::uint32_t index = 0; index < pieces; ++index) {
    const void* data = nullptr;
    std::uint64_t bytes = 0;
    Where where(device_);
    check(TRITONBACKEND_InputBuffer(input, index, &data, &bytes, &where.type, &where.index));
    buffers.push_back({device::to_address(device::to_word(data)), static_cast<std::int64_t>(bytes), where.id()});
    total += buffers.back().bytes;
  }
  if (total != batch::bytes_of(tensor)) {
    fail(Fault::input, "input '", name, "': expected ", batch::bytes_of(tensor), " bytes for the shape ",
         print_shape(shape), ", got ", total);
  }
  if (pieces == 1 &&
      (buffers[0].device == device::Id{} || (buffers[0].device == device_ && !interface_.is_number(name)))) {
    tensor.data = buffers[0].data;
    tensor.device = run::to_api(buffers[0].device);
    return {name, tensor};
  }
  std::byte* end = copies_.emplace_back(static_cast<std::size_t>(total)).data();
  tensor.data = end;
  for (const Buffer& buffer : buffers) {
    copy_now(buffer.device, {std::exchange(end, end + buffer.bytes), buffer.data, buffer.bytes});
  }
  return {name, tensor};
}

std::optional<Exchange::Buffer> Exchange::add_output(std::size_t index, const ingot_tensor& output) {
  if (std::ranges::count(wanted_, index) == 0) {
    return std::nullopt;
  }
  std::vector<std::int64_t> shape(first_ == FirstAxis::added ? 1 : 0, 1);
  shape.insert(shape.end(), output.shape, output.shape + output.ndim);
  shape.resize(std::max<std::size_t>(shape.size(), first_ == FirstAxis::plain ? 1 : 2), 1);
  const std::string datatype(serve::datatype_of(*dtype_from_dlpack(output.dtype.code, output.dtype.bits)));
  TRITONBACKEND_Output* handle = nullptr;
  check(TRITONBACKEND_ResponseOutput(response_, &handle, interface_.outputs()[index].name.c_str(),
                                     TRITONSERVER_StringToDataType(datatype.c_str()), shape.data(),
                                     static_cast<std::uint32_t>(shape.size())));
  void* data = nullptr;
  Where where(device_);
  const std::int64_t bytes = batch::bytes_of(output);
  check(TRITONBACKEND_OutputBuffer(handle, &data, static_cast<std::uint64_t>(bytes), &where.type, &where.index));
  return Buffer{static_cast<std::byte*>(data), bytes, where.id()};
}

void Exchange::place(std::size_t index, ingot_tensor& output) {
  const std::optional<Buffer> buffer = add_output(index, output);
  if (buffer && (buffer->device == device::Id{} || buffer->device == device_)) {
    output.data = buffer->data;
    output.device = run::to_api(buffer->device);
  } else if (buffer) {
    std::byte* copy = copies_.emplace_back(static_cast<std::size_t>(buffer->bytes)).data();
    output.data = copy;
    deferred_.emplace_back(*buffer, copy);
  }
}

bool Exchange::respond() noexcept {
  try {
    for (std::size_t index = 0; !request_.error && index < request_.outputs.size(); ++index) {
      if (ingot_value& value = request_.outputs[index]; value.kind != INGOT_TENSOR) {
        const ingot_tensor number = serve::as_tensor(value);
        if (const std::optional<Buffer> buffer = add_output(index, number)) {
          deferred_.emplace_back(*buffer, run::data_of(number));
        }
      }
    }
    for (const auto& [buffer, from] : std::span(deferred_).first(request_.error ? 0 : deferred_.size())) {
      copy_now(buffer.device, {buffer.data, from, buffer.bytes});
    }
  } catch (...) {
    request_.error = std::current_exception();
  }
  OwnedError error(request_.error ? error_of(request_.error) : nullptr);
  log_failure(response_ != nullptr
                  ? TRITONBACKEND_ResponseSend(response_, TRITONSERVER_RESPONSE_COMPLETE_FINAL, error.get())
                  : error.release());
  return !request_.error;
}

} // namespace ingot::triton
