#include "run/weights.hpp"

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "base/error.hpp"
#include "run/tensor.hpp"
#include "run/weight_copy.hpp"

namespace ingot::run {
namespace {

constexpr std::uint64_t kLeastMapped = std::uint64_t{256} << 10U;

std::int64_t aligned(std::int64_t bytes) { return (bytes + 255) / 256 * 256; }

} // namespace

Weights::Weights(Environment& environment, const Manifest& manifest, const Plan& plan, const Package& package)
    : environment_(environment), manifest_(manifest), owned_(manifest.weights.size()) {
  const std::vector<Weight>& weights = manifest.weights;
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

  std::vector<Upload> uploads;
  std::byte* next = block_.data();
  for (std::size_t i = 0; i < weights.size(); ++i) {
    by_name_.emplace(weights[i].name, i);
    for (const std::string& alias : weights[i].aliases) {
      by_name_.emplace(alias, i);
    }
    const bool stored = !weights[i].derived;
    if (stored && weights[i].state && !prepared[i] && is_all_zero(package.weight(i))) {
      table_.extents.push_back({nullptr, weights[i].bytes});
      continue;
    }
    std::byte* const mapped = stored ? map(i, package.weight(i)) : nullptr;
    std::byte* data = mapped;
    if (in_block(weights[i])) {
      data = std::exchange(next, next + aligned(weights[i].bytes));
    } else if (mapped == nullptr) {
      owned_[i] = device::Memory(environment.device, weights[i].bytes);
      data = owned_[i].data();
    }
    if (stored && mapped == nullptr) {
      uploads.push_back({&package.weight(i), view(i, data)});
    }
    table_.extents.push_back({data, weights[i].bytes});
    environment.counters.weight_bytes += weights[i].bytes;
  }
  upload(environment.device, std::move(uploads), environment.device.background().stream);
}

std::byte* Weights::map(std::size_t index, const FileTensor& stored) {
  // A process may have only so many mappings, and kernels are compiled for aligned weights.
  const bool maps = environment_.options.map_weights && environment_.device.is_host() &&
                    manifest_.weights[index].row_major && stored.bytes >= kLeastMapped && stored.offset % 16 == 0;
  return maps ? mapped_.emplace_back(stored.map()).bytes().data() : nullptr;
}

std::optional<std::size_t> Weights::find(std::string_view name) const {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? std::nullopt : std::optional(found->second);
}

device::View Weights::view(std::size_t index, std::byte* data) const {
  const Weight& weight = manifest_.weights[index];
  return {data, environment_.device.is_host(), size_of(weight.dtype), weight.sizes, weight.strides};
}

device::View Weights::checked_view(std::size_t index, std::string_view name, const ingot_tensor& tensor) const {
  const Weight& weight = manifest_.weights[index];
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

std::optional<std::size_t> Weights::updatable(std::string_view name) const {
  const std::optional<std::size_t> index = find(name);
  if (!index && std::ranges::count(manifest_.unused_weights, name) == 0) {
    fail(Fault::input, "the model has no weight named '", name, "'");
  }
  if (index && manifest_.weights[*index].derived) {
    fail(Fault::input, "weight '", name, "' is computed from other weights: update those");
  }
  return index;
}

Weights::Staged Weights::stage(std::span<const char* const> names, std::span<const ingot_tensor> tensors,
                               device::Stream stream) const {
  std::map<std::size_t, std::vector<std::pair<const char*, device::View>>> views;
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (const std::optional<std::size_t> index = updatable(names[i])) {
      views[*index].emplace_back(names[i], checked_view(*index, names[i], tensors[i]));
    }
  }
  const std::unordered_set<std::string_view> listed(names.begin(), names.end());
  const auto given = [&](std::string_view name) { return listed.contains(name); };
  check_copies(manifest_, given, given);

  device::Device& device = environment_.device;
  const auto copied = [&](std::size_t index, const device::View& from) {
    device::Memory memory(device, manifest_.weights[index].bytes);
    transfer(device, view(index, memory.data()), from, stream);
    return memory;
  };
  Staged staged;
  for (const auto& [index, values] : views) {
    const auto& [name, first] = values.front();
    staged[index] = copied(index, first);
    for (const auto& [alias, other] : values) {
      const bool same_memory = other.data == first.data && other.strides == first.strides;
      if (!same_memory && !same_bytes(device, staged[index], copied(index, other), stream)) {
        fail(Fault::input, untied(name, alias));
      }
    }
  }
  return staged;
}

Weights::Staged Weights::stage(const Shards& files, device::Stream stream) const {
  std::map<std::size_t, const FileTensor*> values;
  for (const FileTensor* tensor : files.tensors()) {
    const std::optional<std::size_t> index =
        files.is_shared(*tensor) && !find(tensor->name) ? std::nullopt : updatable(tensor->name);
    if (index && !values.contains(*index)) {
      values[*index] = files.value_of(manifest_.weights[*index], Fault::input);
    }
  }
  const auto given = [&](std::string_view name) { return files.find(name) != nullptr; };
  check_copies(manifest_, given, given);

  Staged staged;
  std::vector<Upload> uploads;
  for (const auto& [index, tensor] : values) {
    staged[index] = device::Memory(environment_.device, manifest_.weights[index].bytes);
    uploads.push_back({tensor, view(index, staged[index].data())});
  }
  upload(environment_.device, std::move(uploads), stream);
  return staged;
}

void Weights::commit(Staged& staged, device::Stream stream) {
  device::Device& device = environment_.device;
  for (auto& [index, memory] : staged) {
    device::Extent& extent = table_.extents[index];
    if (device.is_host() || manifest_.weights[index].state) {
      environment_.counters.weight_bytes += extent.data == nullptr ? extent.bytes : 0;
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
