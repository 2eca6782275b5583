#include "bridge/op.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <ranges>
#include <span>

#include "base/error.hpp"
#include "base/shape.hpp"

namespace ingot::bridge {
namespace {

constexpr auto kKindNames =
    std::to_array<std::string_view>({"None", "a tensor", "an int", "a float", "a bool", "a string", "a list"});

std::span<const ingot_value> items_of(const ingot_value& list) { return {list.as.list.items, list.as.list.count}; }
std::span<const std::int64_t> sizes_of(const ingot_tensor& tensor) {
  return {tensor.shape, static_cast<std::size_t>(tensor.ndim)};
}
DType dtype_of(const ingot_tensor& tensor) { return dtype_from_dlpack(tensor.dtype.code, tensor.dtype.bits).value(); }

std::string describe(const Parameter& parameter) {
  return concat("argument '", parameter.name, "' of type ", parameter.type_name);
}

Handle view(const Torch& torch, const ingot_tensor& tensor) {
  // PyTorch asks the driver whose memory an address is, and that of an empty tensor may be nobody's.
  const bool empty = std::ranges::count(sizes_of(tensor), 0) != 0;
  const bool cuda = tensor.device.type == INGOT_DEVICE_CUDA;
  void* handle = nullptr;
  check(torch.tensor_view(empty ? nullptr : static_cast<std::byte*>(tensor.data) + tensor.byte_offset, tensor.ndim,
                          tensor.shape, tensor.strides, 0, torch.dtype(dtype_of(tensor)), torch.device_type(cuda),
                          cuda ? tensor.device.index : -1, &handle),
        "view a tensor");
  return {handle, torch.tensor_delete};
}

bool accepts(Type type, std::int32_t kind) {
  switch (type) {
  case Type::tensor:
    return kind == INGOT_TENSOR || kind == INGOT_NONE;
  case Type::integer:
  case Type::boolean:
    return kind == INGOT_INT || kind == INGOT_BOOL;
  case Type::real:
    return kind == INGOT_FLOAT || kind == INGOT_INT || kind == INGOT_BOOL;
  case Type::string:
  case Type::device:
    return kind == INGOT_STRING;
  case Type::other:
    return false;
  default:
    return kind == INGOT_STRING || kind == INGOT_INT;
  }
}

/// The dispatcher trusts each word to be of its argument's type, so all are checked before any is made.
void check_argument(const Parameter& parameter, std::string_view wrappers, const ingot_value& value) {
  if (wrappers.starts_with('?')) {
    if (value.kind != INGOT_NONE) {
      check_argument(parameter, wrappers.substr(1), value);
    }
  } else if (wrappers.starts_with('[') && value.kind == INGOT_LIST) {
    for (const ingot_value& item : items_of(value)) {
      check_argument(parameter, wrappers.substr(1), item);
    }
  } else if (!wrappers.empty() || !accepts(parameter.type, value.kind)) {
    fail(Fault::device, "PyTorch's stable ABI can't pass ", kKindNames.at(static_cast<std::size_t>(value.kind)),
         " as the ", describe(parameter));
  }
}

/// Makes the words of arguments. The dispatcher frees whatever they point to.
struct Encoder {
  const Torch& torch;
  ingot_device device;

  [[nodiscard]] Word encode(Type type, std::string_view wrappers, const ingot_value& value) const {
    if (wrappers.empty()) {
      return element(type, value);
    }
    if (wrappers.starts_with('?')) {
      return value.kind == INGOT_NONE ? 0 : std::bit_cast<Word>(new Word(encode(type, wrappers.substr(1), value)));
    }
    void* list = nullptr;
    check(torch.list_new(value.as.list.count, &list), "make a list");
    for (const ingot_value& item : items_of(value)) {
      check(torch.list_push(list, encode(type, wrappers.substr(1), item)), "extend a list");
    }
    return std::bit_cast<Word>(list);
  }

  [[nodiscard]] Word element(Type type, const ingot_value& value) const {
    void* handle = nullptr;
    switch (type) {
    case Type::tensor:
      if (value.kind == INGOT_TENSOR) {
        return std::bit_cast<Word>(view(torch, value.as.tensor).release());
      }
      check(torch.tensor_undefined(&handle), "make a tensor");
      return std::bit_cast<Word>(handle);
    case Type::string:
      check(torch.string_new(value.as.string, std::strlen(value.as.string), &handle), "make a string");
      return std::bit_cast<Word>(handle);
    case Type::real:
      return std::bit_cast<Word>(value.kind == INGOT_FLOAT ? value.as.real : static_cast<double>(value.as.integer));
    case Type::boolean:
      return value.as.integer != 0 ? 1 : 0;
    case Type::dtype:
      return constant("dtype", value);
    case Type::layout:
      return constant("layout", value);
    case Type::memory_format:
      return constant("memory_format", value);
    case Type::device: {
      const bool cuda = device.type == INGOT_DEVICE_CUDA;
      return static_cast<Word>(torch.device_type(cuda)) << 32U | static_cast<std::uint32_t>(cuda ? device.index : -1);
    }
    default:
      return static_cast<Word>(value.as.integer);
    }
  }

  [[nodiscard]] Word constant(std::string_view kind, const ingot_value& value) const {
    return static_cast<Word>(value.kind == INGOT_STRING ? torch.constant(kind, value.as.string) : value.as.integer);
  }
};

/// Takes over a result's word, and appends the tensors in it.
void collect(const Torch& torch, std::string_view wrappers, Word word, std::vector<Handle>& tensors) {
  if (wrappers.empty()) {
    Handle tensor(std::bit_cast<void*>(word), torch.tensor_delete);
    bool defined = false;
    check(torch.tensor_defined(tensor.get(), &defined), "read a result");
    if (defined) {
      tensors.push_back(std::move(tensor));
    }
  } else if (wrappers.starts_with('?')) {
    if (const std::unique_ptr<Word> inner{std::bit_cast<Word*>(word)}) {
      collect(torch, wrappers.substr(1), *inner, tensors);
    }
  } else {
    const Handle list(std::bit_cast<void*>(word), torch.list_delete);
    std::size_t size = 0;
    check(torch.list_size(list.get(), &size), "read a list");
    for (std::size_t i = 0; i < size; ++i) {
      check(torch.list_item(list.get(), i, &word), "read a list");
      collect(torch, wrappers.substr(1), word, tensors);
    }
  }
}

void fill(const Torch& torch, std::size_t index, const ingot_tensor& to, void* from) {
  std::int32_t dtype = 0;
  std::int64_t rank = 0;
  std::int64_t* first = nullptr;
  check(torch.tensor_dtype(from, &dtype) | torch.tensor_rank(from, &rank) | torch.tensor_sizes(from, &first),
        "read a result");
  // The copy alone would broadcast and convert.
  const std::span<const std::int64_t> sizes(first, static_cast<std::size_t>(rank));
  if (dtype != torch.dtype(dtype_of(to)) || !std::ranges::equal(sizes, sizes_of(to))) {
    const auto found = find_dtype([&](const DTypeInfo& info) { return torch.constant("dtype", info.name) == dtype; });
    fail(Fault::device, "expected result ", index, " to be ", dtype_of(to), ' ', print_shape(sizes_of(to)), ", got ",
         found ? name_of(*found) : "another dtype", ' ', print_shape(sizes));
  }
  check(torch.tensor_copy(view(torch, to).get(), from, 0), "copy a result");
}

} // namespace

Op::Op(const Torch& torch, Schema schema, std::uint64_t version)
    : torch_(torch), schema_(std::move(schema)), version_(std::min(version, torch.version())) {
  // libtorch adapts calls that follow an older schema of its own ops, but it can't know a newer one.
  if (version > torch.version() && schema_.name.starts_with("aten::")) {
    fail(Fault::package, "this libtorch is older than the PyTorch that exported the package");
  }
  for (const Parameter& argument : schema_.arguments) {
    // None and the empty list have a form whatever their type.
    if (argument.type == Type::other && argument.wrappers.empty()) {
      fail(Fault::package, "PyTorch's stable ABI can't pass the ", describe(argument));
    }
  }
  for (const Parameter& result : schema_.results) {
    if (result.type != Type::tensor) {
      fail(Fault::package, "expected only tensors as results, got the type ", result.type_name);
    }
  }
  // torch_call_dispatcher converts each result by the type of the one that is as far from the other end.
  if (!std::ranges::equal(schema_.results, std::views::reverse(schema_.results), {}, &Parameter::wrappers,
                          &Parameter::wrappers)) {
    fail(Fault::package, "PyTorch's stable ABI can't return this mix of Tensor, Tensor? and Tensor[]");
  }
}

void Op::check_registered_schema() const {
  // libtorch adapts a call of an older schema of its own ops.
  const bool adapted = schema_.name.starts_with("aten::") && version_ < torch_.version();
  if (adapted || checked_) {
    return;
  }
  const std::string registered = torch_.schema_of(schema_.name, schema_.overload);
  if (!same_calls(schema_, parse_schema(registered))) {
    fail(Fault::device, "the op's arguments or results have changed since export: it is now ", registered);
  }
  checked_ = true;
}

void Op::call(const ingot_host_call& call) const {
  check_registered_schema();
  const std::span values(call.arguments, call.argument_count);
  const std::span arguments = values.first(values.size() - call.result_count);
  if (arguments.size() != schema_.arguments.size()) {
    fail(Fault::device, "expected ", schema_.arguments.size(), " arguments, got ", arguments.size());
  }
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    check_argument(schema_.arguments[i], schema_.arguments[i].wrappers, arguments[i]);
  }

  if (call.device.type == INGOT_DEVICE_ROCM) {
    fail(Fault::device, "libtorch serves ops only on the CPU and on NVIDIA GPUs; register a function of your own");
  }
  const bool cuda = call.device.type == INGOT_DEVICE_CUDA;
  const Handle stream = cuda ? torch_.use_stream(call.stream, call.device.index) : Handle(nullptr, nullptr);
  std::vector<Word> stack(std::max(arguments.size(), schema_.results.size()));
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const Parameter& parameter = schema_.arguments[i];
    stack[i] = Encoder{torch_, call.device}.encode(parameter.type, parameter.wrappers, arguments[i]);
  }
  check(torch_.call(schema_.name.c_str(), schema_.overload.c_str(), stack.data(), version_), "find or run the op");

  std::vector<Handle> results;
  for (std::size_t i = 0; i < schema_.results.size(); ++i) {
    // A result that is one of the arguments has been written in place.
    std::vector<Handle> aliases;
    collect(torch_, schema_.results[i].wrappers, stack[i], schema_.results[i].alias ? aliases : results);
  }
  if (results.size() != call.result_count) {
    fail(Fault::device, "expected ", call.result_count, " result(s), got ", results.size());
  }
  for (std::size_t i = 0; i < results.size(); ++i) {
    fill(torch_, i, values[arguments.size() + i].as.tensor, results[i].get());
  }
}

} // namespace ingot::bridge
