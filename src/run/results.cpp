#include "run/results.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "run/tensor.hpp"

namespace ingot::run {
namespace {

constexpr std::int64_t kMaxSpareBytes = std::int64_t{1} << 20;

} // namespace

bool Results::owns(const std::byte* address) const {
  return has_memory_ && std::ranges::any_of(storage_, [&](const Storage& storage) {
           return device::to_word(address) - device::to_word(storage.memory.data()) <
                  static_cast<std::uint64_t>(storage.memory.bytes());
         });
}

void Results::begin(const Variant& variant) {
  if (values_.size() < variant.outputs.size()) {
    storage_.resize(variant.outputs.size());
    values_.resize(variant.outputs.size());
  }
  for (Storage& storage : storage_) {
    storage.given = {};
  }
}

device::Extent Results::allocate(std::size_t index, const Output& output, const Values& values, device::Device& device,
                                 const ingot_call_options& options) {
  const std::size_t rank = output.sizes.size();
  std::vector<std::int64_t>& layout = storage_[index].layout;
  layout.resize(2 * rank);
  std::int64_t stride = 1;
  bool empty = false;
  for (std::size_t axis = rank; axis-- > 0;) {
    const std::int64_t size = values.integer(output.sizes[axis]);
    layout[axis] = size;
    layout[rank + axis] = stride;
    empty |= size == 0;
    if (size < 0 || __builtin_mul_overflow(stride, std::max<std::int64_t>(size, 1), &stride) || (stride >> 56) != 0) {
      fail(Fault::input, "output ", index, ": these inputs give axis ", axis, " the impossible size ", size);
    }
  }
  values_[index] = {INGOT_TENSOR,
                    {.tensor = {nullptr, to_api(device.info().id), static_cast<std::int32_t>(rank),
                                to_api(output.dtype), layout.data(), layout.data() + rank, 0}}};
  const std::int64_t bytes = empty ? 0 : stride * size_of(output.dtype);
  std::byte* data = find_memory(index, bytes, device, options);
  if (bytes != 0 && device::to_word(data) % 16 != 0) {
    fail(Fault::argument, "output ", index, ": expected memory at a multiple of 16 bytes, got ",
         static_cast<const void*>(data));
  }
  if (index < options.buffer_count && bytes != 0) {
    const auto other = std::ranges::find_if(storage_, [&](const Storage& storage) {
      return std::max(storage.given.data, data) < std::min(storage.given.data + storage.given.bytes, data + bytes);
    });
    if (other != storage_.end()) {
      fail(Fault::input, "output ", index, ": expected a buffer of its own, got one that overlaps output ",
           other - storage_.begin());
    }
    storage_[index].given = {data, bytes};
  }
  values_[index].as.tensor.data = data;
  return {data, bytes};
}

std::byte* Results::find_memory(std::size_t index, std::int64_t bytes, device::Device& device,
                                const ingot_call_options& options) {
  if (index < options.buffer_count && options.buffers[index].data != nullptr) {
    if (std::cmp_less(options.buffers[index].bytes, bytes)) {
      fail(Fault::input, "output ", index, ": expected a buffer of ", bytes, " bytes for sizes ",
           print_shape(sizes_of(values_[index].as.tensor)), ", got ", options.buffers[index].bytes);
    }
    return static_cast<std::byte*>(options.buffers[index].data);
  }
  if (options.allocator != nullptr) {
    void* data = options.allocator(options.allocator_user, index, &values_[index].as.tensor);
    if (data == nullptr && bytes != 0) {
      fail(Fault::device, "output ", index, ": out of memory: the allocator could not give ", bytes, " bytes");
    }
    return static_cast<std::byte*>(data);
  }
  device::Memory& memory = storage_[index].memory;
  if (!memory.is_on(device) || memory.bytes() < bytes) {
    // Freeing waits for the device, so an output that has grown once gets room to grow again.
    const std::int64_t spare = memory.is_on(device) ? std::min(3 * bytes, kMaxSpareBytes) : 0;
    memory = {};
    memory = device::Memory(device, bytes + spare);
    has_memory_ = true;
  }
  return memory.data();
}

void Results::finish(const Variant& variant, std::size_t variant_index, const Values& values) {
  for (std::size_t i = 0; i < variant.outputs.size(); ++i) {
    const Output& output = variant.outputs[i];
    if (output.kind == ValueKind::real) {
      values_[i] = {INGOT_FLOAT, {.real = values.real(output.value)}};
    } else if (output.kind == ValueKind::integer) {
      values_[i] = {INGOT_INT, {.integer = values.integer(output.value)}};
    } else if (output.kind == ValueKind::boolean) {
      values_[i] = {INGOT_BOOL, {.integer = values.holds(output.value) ? 1 : 0}};
    }
  }
  count_ = variant.outputs.size();
  variant_ = variant_index;
  tree_ = variant.result.c_str();
}

} // namespace ingot::run
