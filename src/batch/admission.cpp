#include "batch/admission.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "run/match.hpp"
#include "run/tensor.hpp"

namespace ingot::batch {
namespace {

using Describes = Batching::Describes;

template <class Plain> void append(std::string& key, const Plain& value) {
  key.append(reinterpret_cast<const char*>(&value), sizeof(value));
}

device::View packed_like(const device::View& view, void* host) {
  return {static_cast<std::byte*>(host), true, view.item, view.sizes, device::row_major_strides(view.sizes)};
}

/// Whether the parts cover an axis of `total` elements, in order and with nothing over.
bool covers(Describes kind, std::span<const std::int64_t> values, std::int64_t total) {
  if (kind == Describes::lengths) {
    const auto fits = [&](std::int64_t length) { return length >= 0 && (total -= length) >= 0; };
    return std::ranges::all_of(values, fits) && total == 0;
  }
  if (values.empty()) {
    return kind == Describes::starts && total == 0;
  }
  return values.front() == 0 && std::ranges::is_sorted(values) &&
         (kind == Describes::starts ? values.back() <= total : values.back() == total);
}

} // namespace

Admission::Admission(const run::Model& model, std::size_t entry)
    : entry_(model.plan().entries.at(entry)), device_(model.environment().device), programs_(model.programs(entry)) {
  bindings_.reserve(programs_.size());
  for (const run::Program& program : programs_) {
    bindings_.emplace_back(program, device_);
  }
}

void Admission::admit(Request& request) {
  std::vector<std::vector<std::int64_t>> shapes = match(request);
  if (!entry_.batching) {
    return;
  }
  request.bounds.resize(request.inputs.size());
  for (std::size_t i = 0; i < request.inputs.size(); ++i) {
    if (entry_.batching->inputs[i].describes != Describes::nothing) {
      request.bounds[i] = read_bounds(request, i);
    }
  }
  request.key = key_of(request);
  request.expect(shapes.size());
  for (std::size_t i = 0; i < shapes.size(); ++i) {
    request.place_output(i, run::to_api(entry_.variants[request.variant].outputs[i].dtype), std::move(shapes[i]));
  }
}

std::vector<std::vector<std::int64_t>> Admission::match(Request& request) {
  if (request.inputs.size() != entry_.inputs.size()) {
    fail(Fault::input, "expected ", entry_.inputs.size(), " inputs, got ", request.inputs.size());
  }
  // The call gets row-major copies, in the memory that it needs.
  std::vector<ingot_value> inputs(request.inputs.begin(), request.inputs.end());
  for (ingot_value& input : inputs) {
    if (input.kind == INGOT_TENSOR &&
        (run::on_host(input.as.tensor) || run::is_on(input.as.tensor, device_.info().id))) {
      input.as.tensor.device = {INGOT_DEVICE_CPU, 0};
      input.as.tensor.strides = nullptr;
    }
  }
  const std::scoped_lock lock(mutex_);
  for (request.variant = 0; request.variant < programs_.size(); ++request.variant) {
    if (run::match(programs_[request.variant], {}, inputs, bindings_[request.variant], nullptr)) {
      std::vector<std::vector<std::int64_t>> shapes;
      const std::span outputs(entry_.variants[request.variant].outputs);
      for (const Output& output : entry_.batching ? outputs : outputs.first(0)) {
        std::vector<std::int64_t>& sizes = shapes.emplace_back();
        for (const ExprId size : output.sizes) {
          sizes.push_back(bindings_[request.variant].values().integer(size));
        }
        if (std::ranges::any_of(sizes, [](std::int64_t size) { return size < 0; })) {
          fail(Fault::input, "these inputs give an output the impossible sizes ", print_shape(sizes));
        }
        device::row_major_strides(sizes); // It refuses more elements than memory holds.
      }
      return shapes;
    }
  }
  std::vector<run::Mismatch> mismatches(programs_.size());
  for (std::size_t i = 0; i < programs_.size(); ++i) {
    run::match(programs_[i], {}, inputs, bindings_[i], &mismatches[i]);
  }
  fail(Fault::input, std::ranges::max_element(mismatches, {}, &run::Mismatch::progress)->reason);
}

std::vector<std::int64_t> Admission::read_bounds(const Request& request, std::size_t index) const {
  const Batching::Input& rule = entry_.batching->inputs[index];
  const device::View given = run::view_of(request.inputs[index].as.tensor);
  std::vector<std::int64_t> values(static_cast<std::size_t>(given.elements()));
  std::vector<std::int32_t> narrow(given.item == 4 ? values.size() : 0);
  const device::View copy = packed_like(given, given.item == 4 ? static_cast<void*>(narrow.data()) : values.data());
  if (given.on_host) {
    device::copy_on_host(copy, given);
  } else {
    const device::Scope scope(device_);
    transfer(device_, copy, given, device_.background().stream);
  }
  std::ranges::copy(narrow, values.begin());

  const std::uint32_t axis = *entry_.batching->inputs[rule.described].axis;
  const std::int64_t total = request.inputs[rule.described].as.tensor.shape[axis];
  if (!covers(rule.describes, values, total)) {
    fail(Fault::input, "input '", entry_.inputs[index], "': expected ",
         rule.describes == Describes::lengths  ? "lengths that are not negative and add up to "
         : rule.describes == Describes::starts ? "offsets that start at 0, never fall and stay within "
                                               : "offsets that start at 0, never fall and end at ",
         total, ", the size of '", entry_.inputs[rule.described], "' on axis ", axis);
  }
  return values;
}

std::string Admission::key_of(const Request& request) const {
  std::string key;
  for (std::size_t i = 0; i < request.inputs.size(); ++i) {
    const ingot_value& input = request.inputs[i];
    const Batching::Input& rule = entry_.batching->inputs[i];
    append(key, input.kind);
    if (input.kind != INGOT_TENSOR) {
      append(key, input.kind == INGOT_NONE ? 0 : input.as.integer);
      continue;
    }
    const ingot_tensor& tensor = input.as.tensor;
    append(key, tensor.dtype);
    append(key, tensor.ndim);
    for (std::uint32_t axis = 0; std::cmp_less(axis, tensor.ndim); ++axis) {
      if (axis != rule.axis && std::ranges::count(rule.padded, axis) == 0) {
        append(key, tensor.shape[axis]);
      }
    }
    if (rule.axis) {
      continue;
    }
    // Comparing values on a device would cost more than a call of its own.
    append(key, device::to_word(run::on_host(tensor) ? nullptr : &request));
    if (const device::View view = run::view_of(tensor); view.on_host) {
      const std::size_t start = key.size();
      key.resize(start + static_cast<std::size_t>(view.elements() * view.item));
      device::copy_on_host(packed_like(view, key.data() + start), view);
    }
  }
  return key;
}

} // namespace ingot::batch
