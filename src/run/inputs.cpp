#include "run/inputs.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "device/memory.hpp"
#include "run/tensor.hpp"

namespace ingot::run {
namespace {

constexpr std::int64_t kMaxStagedBytes = std::int64_t{512} << 10;
/// One launch that copies costs about as much as patching the arguments of this many nodes.
constexpr std::uint32_t kMinStagedUses = 16;
constexpr unsigned kCalmCalls = 8;

} // namespace

Inputs::Inputs(const Program& program, device::Device& device, Bindings& bindings)
    : program_(program), device_(device), bindings_(bindings), tensors_(program.inputs.size()) {
  for (std::uint32_t i = 0; i < tensors_.size(); ++i) {
    const Input& input = program.variant.inputs[i];
    if (program.inputs[i].buffer != Program::kNoBuffer) {
      used_.push_back(i);
      // No size is negative, so the first call finds them all changed.
      const std::vector<std::int64_t> unset(input.sizes.size(), -1);
      tensors_[i].given = tensors_[i].expected = {nullptr, false, size_of(input.dtype), unset, unset};
      tensors_[i].bytes = -1;
    }
  }
  staged_.reserve(used_.size());
}

void Inputs::take(std::span<const ingot_value> inputs) {
  for (const std::uint32_t i : used_) {
    try {
      take_tensor(i, inputs[i].as.tensor);
    } catch (const Error& error) {
      tensors_[i].bytes = -1;
      fail(error.fault(), "input '", program_.input_names[i], "': ", error.what());
    }
  }
  for (const std::uint32_t i : used_) {
    if (program_.variant.inputs[i].written) {
      check_written(i);
    }
  }
}

void Inputs::take_tensor(std::size_t index, const ingot_tensor& source) {
  const Input& input = program_.variant.inputs[index];
  Tensor& tensor = tensors_[index];
  device::View& given = tensor.given;
  device::View& expected = tensor.expected;
  bool changed = tensor.bytes < 0;
  bool strides_match = true;
  std::uint64_t row_major = 1;
  for (std::size_t axis = given.sizes.size(); axis-- > 0;) {
    const std::int64_t size = source.shape[axis];
    const std::int64_t wanted = bindings_.values().integer(input.strides[axis]);
    changed |= size != expected.sizes[axis] || wanted != expected.strides[axis];
    given.sizes[axis] = expected.sizes[axis] = size;
    given.strides[axis] = source.strides != nullptr ? source.strides[axis] : static_cast<std::int64_t>(row_major);
    expected.strides[axis] = wanted;
    strides_match &= size == 1 || given.strides[axis] == wanted;
    row_major *= static_cast<std::uint64_t>(size);
  }
  if (changed) {
    const auto [low, high] = expected.span();
    if (low < 0) {
      fail(Fault::package, "the plan gives it the strides ", print_shape(expected.strides));
    }
    tensor.bytes = high;
  }
  tensor.laid_out = strides_match || tensor.bytes == 0;
  given.data = data_of(source);
  given.on_host = run::on_host(source);
  const auto [low, high] = tensor.laid_out ? std::pair<std::int64_t, std::int64_t>(0, tensor.bytes) : given.span();
  tensor.begin = given.data + low;
  tensor.end = given.data + high;

  const bool aligned = (device::to_word(given.data) & static_cast<std::uint64_t>(input.alignment - 1)) == 0;
  if (given.on_host && !device_.is_host()) {
    tensor.route = Route::host;
  } else {
    tensor.route = tensor.bytes == 0 || (tensor.laid_out && aligned) ? Route::direct : Route::strided;
  }
  if (!tensor.laid_out && expected.may_overlap_itself()) {
    fail(Fault::input, "expected strides ", print_shape(expected.strides), ", got ", print_shape(given.strides));
  }
  tensor.stageable = tensor.route == Route::direct && !input.written && tensor.bytes <= kMaxStagedBytes;
  tensor.host = {};
}

void Inputs::check_written(std::size_t index) const {
  const Tensor& tensor = tensors_[index];
  if (tensor.given.may_overlap_itself()) {
    fail(Fault::input, "input '", program_.input_names[index], "': the model writes it, so expected elements that do ",
         "not overlap, got sizes ", print_shape(tensor.given.sizes), " with strides ",
         print_shape(tensor.given.strides));
  }
  for (const std::uint32_t i : used_) {
    const Tensor& other = tensors_[i];
    if (i != index && other.begin < tensor.end && tensor.begin < other.end && may_overlap(tensor.given, other.given)) {
      fail(Fault::input, "input '", program_.input_names[index], "': the model writes it, so expected memory of its ",
           "own, got memory that overlaps input '", program_.input_names[i], "'");
    }
  }
}

int Inputs::overlapping(const device::Extent& extent) const {
  const auto found = std::ranges::find_if(used_, [&](std::uint32_t i) {
    return std::max(tensors_[i].begin, extent.data) < std::min(tensors_[i].end, extent.data + extent.bytes);
  });
  return found == used_.end() ? -1 : static_cast<int>(*found);
}

bool Inputs::size_slots(std::span<std::int64_t> sizes, bool graphs, bool may_stage) {
  std::uint32_t uses = 0;
  std::uint64_t addresses = 1;
  for (const std::uint32_t i : used_) {
    if (graphs && tensors_[i].stageable) {
      uses += program_.inputs[i].steps;
      addresses = extend_hash(addresses, device::to_word(tensors_[i].given.data));
    }
  }
  restless_ = addresses_ != 0 && addresses != addresses_ ? kCalmCalls : restless_ - std::min(restless_, 1U);
  addresses_ = addresses;

  bool changed = false;
  for (const std::uint32_t i : used_) {
    Tensor& tensor = tensors_[i];
    const Program::InputUse& use = program_.inputs[i];
    // The slot is there even while it is not used, so that starting to stage moves nothing else.
    const bool worth_staging = tensor.stageable && uses >= kMinStagedUses && use.steps != 0;
    if (worth_staging && may_stage && restless_ != 0) {
      tensor.route = Route::staged;
    }
    const bool in_arena =
        worth_staging || tensor.route == Route::strided || (tensor.route == Route::host && use.steps != 0);
    const std::int64_t bytes = in_arena ? tensor.bytes : 0;
    changed |= std::exchange(sizes[use.buffer], bytes) != bytes;
  }
  return changed;
}

void Inputs::place(std::byte* arena, std::span<const std::int64_t> offsets) {
  for (const std::uint32_t i : used_) {
    Tensor& tensor = tensors_[i];
    const std::uint32_t slot = program_.inputs[i].buffer;
    tensor.expected.data = tensor.route == Route::direct ? tensor.given.data : arena + offsets[slot];
    bindings_.set_slot(slot, {tensor.expected.data, tensor.bytes});
  }
}

void Inputs::copy_in(const device::Queue& queue) {
  staged_.clear();
  for (const std::uint32_t i : used_) {
    Tensor& tensor = tensors_[i];
    if (tensor.route == Route::staged) {
      staged_.push_back({tensor.expected.data, tensor.given.data, tensor.bytes});
    } else if (tensor.route == Route::strided) {
      device_.copy_strided(tensor.expected, tensor.given, queue.stream);
    } else if (tensor.route == Route::host) {
      upload(i, queue);
    }
  }
  if (!staged_.empty()) {
    device_.copy_many(staged_, queue.stream);
  }
}

void Inputs::upload(std::size_t index, const device::Queue& queue) {
  Tensor& tensor = tensors_[index];
  const bool written = program_.variant.inputs[index].written;
  std::byte* data = tensor.given.data;
  if (!tensor.laid_out) {
    tensor.packed.resize(static_cast<std::size_t>(tensor.bytes));
    device::View packed = tensor.expected;
    data = packed.data = tensor.packed.data();
    copy_on_host(packed, tensor.given);
  }
  if (!written) {
    tensor.host = {data, tensor.bytes};
  }
  if (program_.inputs[index].steps == 0 || tensor.bytes == 0) {
    return;
  }
  const bool pinned = device_.reads_late(data);
  if (queue.capture != 0 && (written || !tensor.laid_out || !pinned)) {
    const char* kind = tensor.laid_out ? "not pinned" : "strided";
    fail(Fault::input, "input '", program_.input_names[index],
         "': expected it on the device while the stream is being ", "captured, got one in host memory that is ",
         written ? "written" : kind);
  }
  if (pinned && !uploads_) {
    uploads_ = device_.make_fence();
  }
  // Copying pinned memory aside now would miss what earlier work on the stream is still to write there.
  device_.copy({tensor.expected.data, data, tensor.bytes}, queue.stream);
  if (pinned && queue.capture == 0) {
    uploads_->mark_exactly(queue);
    uploading_ = true;
  }
}

void Inputs::finish_uploads() noexcept {
  uploading_ = false;
  try {
    uploads_->wait();
  } catch (...) { // NOLINT(bugprone-empty-catch): a lost context reads nothing more, and the next operation reports it.
  }
}

void Inputs::copy_back(device::Stream stream) const {
  for (const std::uint32_t i : used_) {
    const Tensor& tensor = tensors_[i];
    if (!program_.variant.inputs[i].written) {
      continue;
    }
    if (tensor.route == Route::strided) {
      device_.copy_strided(tensor.given, tensor.expected, stream);
    } else if (tensor.route == Route::host) {
      transfer(device_, tensor.given, tensor.expected, stream);
    }
  }
}

} // namespace ingot::run
