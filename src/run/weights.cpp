#include "run/weights.hpp"

#include <algorithm>
#include <cstring>

#include "base/error.hpp"
#include "run/tensor.hpp"

namespace ingot::run {
namespace {

std::int64_t aligned(std::int64_t bytes) { return (bytes + 255) / 256 * 256; }

bool all_zero(std::span<const std::byte> bytes) {
  return bytes.empty() || (bytes[0] == std::byte{} && std::memcmp(bytes.data(), &bytes[0] + 1, bytes.size() - 1) == 0);
}

/// Copies a row-major tensor out of a mapped file, and evicts it from `file`. The host copies a few rows at a time, so
/// that the two are never both resident.
template <class File>
void copy_out(device::Device& device, device::View to, device::View from, const File& file, device::Stream stream) {
  constexpr std::int64_t kPieceBytes = std::int64_t{16} << 20;
  const auto evict = [&] { file.evict({from.data, static_cast<std::size_t>(from.elements() * from.item)}); };
  if (!device.is_host() || from.elements() * from.item <= kPieceBytes) {
    transfer(device, to, from, stream);
    evict();
    return;
  }
  evict();
  const auto axis = static_cast<std::size_t>(
      std::ranges::find_if(from.sizes, [](std::int64_t size) { return size != 1; }) - from.sizes.begin());
  const std::int64_t rows = std::max<std::int64_t>(kPieceBytes / (from.strides[axis] * from.item), 1);
  for (std::int64_t left = from.sizes[axis]; left > 0; left -= rows) {
    to.sizes[axis] = from.sizes[axis] = std::min(rows, left);
    copy_out(device, to, from, file, stream);
    to.data += to.sizes[axis] * to.strides[axis] * to.item;
    from.data += from.sizes[axis] * from.strides[axis] * from.item;
  }
}

} // namespace

Weights::Weights(Environment& environment, const Package& package, const Plan& plan,
                 std::span<const std::span<const std::byte>> checked)
    : environment_(environment), package_(package), owned_(package.manifest().weights.size()) {
  const std::vector<Weight>& weights = package.manifest().weights;
  std::vector<bool> prepared(weights.size());
  if (plan.prepare) {
    for (const Buffer& buffer : plan.prepare->buffers) {
      if (buffer.kind == Buffer::Kind::weight) {
        prepared[buffer.index] = true;
      }
    }
  }
  const auto in_block = [&](const Weight& weight) { return !environment.device.is_host() && !weight.state; };
  std::int64_t total = 0;
  for (const Weight& weight : weights) {
    if (in_block(weight) && __builtin_add_overflow(total, aligned(weight.bytes), &total)) {
      fail(Fault::package, package.path(), ": its weights are beyond any memory");
    }
  }
  block_ = device::Memory(environment.device, total);

  std::byte* next = block_.data();
  for (std::size_t i = 0; i < weights.size(); ++i) {
    by_name_.emplace(weights[i].name, i);
    for (const std::string& alias : weights[i].aliases) {
      by_name_.emplace(alias, i);
    }
    table_.extents.push_back({in_block(weights[i]) ? next : nullptr, weights[i].bytes});
    next += in_block(weights[i]) ? aligned(weights[i].bytes) : 0;
    if (weights[i].derived) {
      load(i, {}, true);
    } else {
      // The host reads a weight where it is mapped, so only the pages that calls touch need be resident.
      load(i, i < checked.size() ? checked[i] : package.weight(i, !environment.device.is_host()), prepared[i]);
    }
    environment.counters.weight_bytes += table_.extents[i].data != nullptr ? weights[i].bytes : 0;
  }
}

void Weights::load(std::size_t index, std::span<const std::byte> stored, bool keep_zeros) {
  const Weight& weight = package_.manifest().weights[index];
  device::Device& device = environment_.device;
  std::byte*& data = table_.extents[index].data;
  auto* mapped = const_cast<std::byte*>(stored.data()); // No step may write a weight where it is mapped.
  if (weight.state && !keep_zeros && all_zero(stored)) {
    package_.evict(stored);
    return;
  }
  if (device.is_host() && !weight.derived && weight.row_major &&
      device::to_word(mapped) % static_cast<std::uint64_t>(size_of(weight.dtype)) == 0) {
    data = mapped;
    return;
  }
  if (data == nullptr) {
    owned_[index] = device::Memory(device, weight.bytes);
    data = owned_[index].data();
  }
  if (!weight.derived) {
    copy_out(device, view(index, data),
             {mapped, true, size_of(weight.dtype), weight.sizes, device::row_major_strides(weight.sizes)}, package_,
             nullptr);
  }
}

std::optional<std::size_t> Weights::find(std::string_view name) const {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? std::nullopt : std::optional(found->second);
}

device::View Weights::view(std::size_t index, std::byte* data) const {
  const Weight& weight = package_.manifest().weights[index];
  return {data, environment_.device.is_host(), size_of(weight.dtype), weight.sizes, weight.strides};
}

device::View Weights::checked_view(std::size_t index, std::string_view name, const ingot_tensor& tensor) const {
  const Weight& weight = package_.manifest().weights[index];
  const device::Info& info = environment_.device.info();
  if (tensor.ndim < 0 || (tensor.ndim > 0 && tensor.shape == nullptr) ||
      (tensor.data == nullptr && weight.bytes != 0)) {
    fail(Fault::input, "weight '", name, "': expected a tensor with a shape and data, got a null pointer");
  }
  if (!has_dtype(tensor, weight.dtype)) {
    fail(Fault::input, "weight '", name, "': expected dtype ", weight.dtype, ", got ", print(tensor.dtype));
  }
  if (!std::ranges::equal(sizes_of(tensor), weight.sizes)) {
    fail(Fault::input, "weight '", name, "': expected sizes ", print_shape(weight.sizes), ", got ",
         print_shape(sizes_of(tensor)));
  }
  if (!on_host(tensor) && !is_on(tensor, info.id)) {
    fail(Fault::input, "weight '", name, "': expected it in host memory or on ", info.name, ", got ",
         print(tensor.device));
  }
  return view_of(tensor);
}

Weights::Staged Weights::stage(std::span<const char* const> names, std::span<const ingot_tensor> tensors,
                               const Shards* files, device::Stream stream) const {
  const Manifest& manifest = package_.manifest();
  std::map<std::size_t, device::View> views;
  for (std::size_t i = 0; i < names.size(); ++i) {
    const std::optional<std::size_t> index = find(names[i]);
    if (!index) {
      if (std::ranges::count(manifest.unused_weights, names[i]) == 0) {
        fail(Fault::input, "the model has no weight named '", names[i], "'");
      }
    } else if (manifest.weights[*index].derived) {
      fail(Fault::input, "weight '", names[i], "' is computed from other weights: update those");
    } else {
      views[*index] = checked_view(*index, names[i], tensors[i]);
    }
  }
  Staged staged;
  for (const auto& [index, from] : views) {
    staged[index] = device::Memory(environment_.device, manifest.weights[index].bytes);
    const device::View to = view(index, staged[index].data());
    if (files != nullptr) {
      copy_out(environment_.device, to, from, *files, stream);
    } else {
      transfer(environment_.device, to, from, stream);
    }
  }
  return staged;
}

void Weights::commit(Staged& staged, device::Stream stream) {
  device::Device& device = environment_.device;
  for (auto& [index, memory] : staged) {
    device::Extent& extent = table_.extents[index];
    if (device.is_host() || package_.manifest().weights[index].state) {
      environment_.counters.weight_bytes += extent.data == nullptr ? extent.bytes : 0;
      if (extent.data != nullptr) {
        package_.evict({extent.data, static_cast<std::size_t>(extent.bytes)});
      }
      extent.data = memory.data();
      std::swap(owned_[index], memory);
      ++table_.version;
    } else {
      device.copy({extent.data, memory.data(), extent.bytes}, stream);
    }
  }
  device.synchronize(stream);
}

} // namespace ingot::run
