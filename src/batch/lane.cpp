#include "batch/lane.hpp"

#include <algorithm>
#include <cstring>

#include "base/error.hpp"
#include "run/tensor.hpp"

namespace ingot::batch {
namespace {

using Describes = Batching::Describes;
using device::View;

constexpr std::int64_t kAlignment = 256;
constexpr std::int64_t kUnused = -1;

/// Makes room for a tensor at the end of a buffer, and returns where it starts.
std::int64_t append(std::int64_t& end, const ingot_tensor& tensor) {
  const std::int64_t start = (end + kAlignment - 1) / kAlignment * kAlignment;
  end = start + bytes_of(tensor);
  return start;
}

/// The block of `whole` with the sizes of `part`, which starts at `position` along `axis` and at 0 along the others.
View block_of(const View& whole, const View& part, std::size_t axis, std::int64_t position) {
  View block{whole.data, whole.on_host, whole.item, part.sizes, whole.strides};
  block.data += position == 0 ? 0 : position * whole.strides[axis] * whole.item;
  return block;
}

device::Stream new_stream(device::Device& device) {
  const device::Scope scope(device);
  return device.create_stream();
}

} // namespace

Lane::Lane(run::Model& model, std::size_t entry, Counters& counters, bool sole_thread)
    : model_(model), index_(entry), entry_(model.plan().entries.at(entry)), device_(model.environment().device),
      counters_(counters), sole_thread_(sole_thread), stream_(new_stream(device_)) {}

Lane::~Lane() {
  const device::Scope scope(device_);
  device_.destroy_stream(stream_);
}

void Lane::run(const Group& group) noexcept {
  try {
    call(group);
    return;
  } catch (...) {
    group.requests().front()->error = std::current_exception();
  }
  if (group.requests().size() > 1) {
    ++counters_.splits;
    try {
      run_halves(group.requests());
    } catch (...) {
      std::ranges::for_each(group.requests(), [](Request* request) { request->error = std::current_exception(); });
    }
  }
}

void Lane::run_halves(std::span<Request* const> requests) {
  requests.front()->error = nullptr;
  const Limits limits(entry_, kUnlimited, kUnlimited);
  for (const std::span half : {requests.first(requests.size() / 2), requests.subspan(requests.size() / 2)}) {
    Group group(entry_, *half.front());
    for (Request* request : half.subspan(1)) {
      if (!group.add(*request, limits)) {
        fail(Fault::internal, "half of a batch does not fit a batch");
      }
    }
    run(group);
  }
}

void Lane::call(const Group& group) {
  const device::Scope scope(device_);
  try {
    stage(group);
    const ingot_call_options options{.stream = stream_, .sole_thread = sole_thread_ ? 1U : 0U, .wait = 1};
    model_.call(index_, inputs_, options, group.requests().front()->state, results_);
    deliver(group);
  } catch (...) {
    // Queued copies may still use the requests' memory. An error that comes again here is one that stays.
    try {
      device_.synchronize(stream_);
    } catch (const Error&) {
      counters_.lost = true;
    }
    throw;
  }
  ++counters_.calls;
  counters_.requests += std::ssize(group.requests());
  counters_.rows += group.rows();
  counters_.tokens += group.tokens();
}

const Batching::Input& Lane::rule(std::size_t input) const {
  static const Batching::Input shared;
  return entry_.batching ? entry_.batching->inputs[input] : shared;
}

bool Lane::is_used_in_place(const Group& group, std::size_t input) const {
  const ingot_tensor& tensor = group.requests().front()->inputs[input].as.tensor;
  const auto writes = [&](const Variant& variant) { return variant.inputs[input].written; };
  return (group.requests().size() == 1 || !rule(input).axis) && rule(input).describes == Describes::nothing &&
         run::is_on(tensor, device_.info().id) && tensor.strides == nullptr &&
         std::ranges::none_of(entry_.variants, writes);
}

void Lane::reserve(device::Memory& memory, std::int64_t bytes, bool pinned) {
  if (memory.data() == nullptr || memory.bytes() < bytes) {
    // Freeing waits for the device, so it should be rare.
    const std::int64_t room = std::max<std::int64_t>(bytes + (bytes / 2), 1 << 16);
    memory = {};
    memory = pinned ? device::Memory::pinned(device_, room) : device::Memory(device_, room);
  }
}

void Lane::stage(const Group& group) {
  const std::span first = group.requests().front()->inputs;
  inputs_.assign(first.begin(), first.end());
  starts_.assign(inputs_.size(), kUnused);
  std::int64_t end = 0;
  for (std::size_t i = 0; i < inputs_.size(); ++i) {
    if (inputs_[i].kind == INGOT_TENSOR && !is_used_in_place(group, i)) {
      ingot_tensor& tensor = inputs_[i].as.tensor;
      tensor = {nullptr, run::to_api(device_.info().id), tensor.ndim, tensor.dtype, group.sizes(i).data(), nullptr, 0};
      starts_[i] = append(end, tensor);
    }
  }
  reserve(pinned_inputs_, end, true);
  if (!device_.is_host()) {
    reserve(device_inputs_, end, false);
  }
  std::byte* const pinned = pinned_inputs_.data();
  std::byte* const on_device = device_.is_host() ? pinned : device_inputs_.data();

  // Neighbouring inputs go to the device in one copy.
  std::int64_t from = 0;
  std::int64_t to = 0;
  const auto upload = [&] {
    if (!device_.is_host()) {
      device_.copy({on_device + from, pinned + from, to - from}, stream_);
    }
    from = to;
  };
  for (std::size_t i = 0; i < inputs_.size(); ++i) {
    if (starts_[i] == kUnused) {
      continue;
    }
    ingot_tensor& tensor = inputs_[i].as.tensor;
    const auto on_host = [&](const Request* request) { return run::on_host(request->inputs[i].as.tensor); };
    const bool made_here = rule(i).describes != Describes::nothing || std::ranges::all_of(group.requests(), on_host);
    const bool staged = made_here || !rule(i).padded.empty() || std::ranges::any_of(group.requests(), on_host);
    if (staged) {
      join(group, i, pinned + starts_[i], true);
    }
    if (made_here && std::ranges::all_of(entry_.variants, [&](const Variant& it) { return it.inputs[i].host; })) {
      tensor.data = pinned + starts_[i];
      tensor.device = {INGOT_DEVICE_CPU, 0};
      continue;
    }
    tensor.data = on_device + starts_[i];
    if (staged) {
      from = from == to ? starts_[i] : from;
      to = starts_[i] + bytes_of(tensor);
    }
    if (!made_here) {
      upload();
      join(group, i, on_device + starts_[i], false);
    }
  }
  upload();
}

void Lane::join(const Group& group, std::size_t input, std::byte* to, bool from_host) {
  const Batching::Input& how = rule(input);
  View whole = run::view_of(inputs_[input].as.tensor);
  whole.data = to;
  whole.on_host = from_host;
  if (from_host && !how.padded.empty() && group.requests().size() > 1 && whole.elements() != 0) {
    // Doubling what is there, since a copy for each element is slow.
    std::memcpy(to, how.filler.data(), static_cast<std::size_t>(whole.item));
    for (std::int64_t done = whole.item, all = whole.elements() * whole.item; done < all; done *= 2) {
      std::memcpy(to + done, to, static_cast<std::size_t>(std::min(done, all - done)));
    }
  }
  std::int64_t position = 0;
  std::int64_t base = 0; // where the request starts in the input that this one describes
  for (const Request* request : how.axis ? group.requests() : group.requests().first(1)) {
    const View part = run::view_of(request->inputs[input].as.tensor);
    const View block = block_of(whole, part, how.axis.value_or(0), position);
    if (how.describes != Describes::nothing) {
      std::byte* element = block.data;
      for (const std::int64_t bound : request->bounds[input]) {
        const std::int64_t moved = bound + (how.describes == Describes::lengths ? 0 : base);
        std::memcpy(std::exchange(element, element + part.item), &moved, static_cast<std::size_t>(part.item));
      }
      base += request->inputs[how.described].as.tensor.shape[*rule(how.described).axis];
    } else if (part.on_host == from_host) {
      from_host ? device::copy_on_host(block, part) : device_.copy_strided(block, part, stream_);
    }
    position += how.axis ? part.sizes[*how.axis] - (how.describes == Describes::offsets ? 1 : 0) : 0;
  }
}

void Lane::deliver(const Group& group) {
  const std::span outputs = results_.values();
  if (Request& alone = *group.requests().front(); !entry_.batching) {
    alone.variant = results_.variant();
    alone.expect(outputs.size());
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      alone.outputs[i] = outputs[i];
      if (const ingot_tensor& tensor = outputs[i].as.tensor; outputs[i].kind == INGOT_TENSOR) {
        alone.place_output(i, tensor.dtype, {tensor.shape, tensor.shape + tensor.ndim});
      }
    }
  }
  starts_.assign(outputs.size(), kUnused);
  std::int64_t end = 0;
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const auto wants_on_host = [&](const Request* request) {
      const ingot_tensor& to = request->outputs[i].as.tensor;
      return to.data != nullptr && run::on_host(to);
    };
    if (outputs[i].kind != INGOT_TENSOR) {
      continue;
    }
    split(group, i, run::data_of(outputs[i].as.tensor), device_.is_host());
    if (!device_.is_host() && std::ranges::any_of(group.requests(), wants_on_host)) {
      starts_[i] = append(end, outputs[i].as.tensor);
    }
  }
  if (device_.is_host()) {
    return;
  }
  reserve(pinned_outputs_, end, true);
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (const ingot_tensor& tensor = outputs[i].as.tensor; starts_[i] != kUnused) {
      device_.copy({pinned_outputs_.data() + starts_[i], run::data_of(tensor), bytes_of(tensor)}, stream_);
    }
  }
  device_.synchronize(stream_);
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (starts_[i] != kUnused) {
      split(group, i, pinned_outputs_.data() + starts_[i], true);
    }
  }
}

void Lane::split(const Group& group, std::size_t output, std::byte* from, bool to_host) {
  const ingot_tensor& result = results_.values()[output].as.tensor;
  View whole = run::view_of(result);
  whole.data = from;
  whole.on_host = to_host;
  const std::size_t axis = entry_.batching ? entry_.batching->outputs[output] : 0;
  // A plan whose sizes do not add up must not hand one request another's rows.
  std::int64_t total = 0;
  for (const Request* request : entry_.batching ? group.requests() : std::span<Request* const>()) {
    const ingot_tensor& own = request->outputs[output].as.tensor;
    const bool inside = std::ranges::equal(run::sizes_of(own), whole.sizes, std::less_equal());
    total += own.shape[axis];
    if (!inside || own.dtype.code != result.dtype.code || own.dtype.bits != result.dtype.bits ||
        (request == group.requests().back() && total != whole.sizes[axis])) {
      fail(Fault::package, "output ", output, ": the requests' parts do not make up its sizes ",
           print_shape(whole.sizes));
    }
  }
  std::int64_t position = 0;
  for (const Request* request : group.requests()) {
    const View part = run::view_of(request->outputs[output].as.tensor);
    if (part.data != nullptr && part.on_host == to_host) {
      const View block = block_of(whole, part, axis, position);
      to_host ? device::copy_on_host(part, block) : device_.copy_strided(part, block, stream_);
    }
    position += entry_.batching ? part.sizes[axis] : 0;
  }
}

} // namespace ingot::batch
