#include "cli/call.hpp"

#include <ingot/ingot_torch.h>

#include <algorithm>
#include <cstring>
#include <iostream>

#include "api/boundary.hpp"
#include "base/text.hpp"
#include "run/defaults.hpp"

namespace ingot::cli {
namespace {

template <class Number> Number element(const StoredTensor& tensor) {
  Number value{};
  std::memcpy(&value, tensor.bytes.data(), sizeof(value));
  return value;
}

ingot_value to_scalar(const StoredTensor& tensor) {
  switch (tensor.dtype) {
  case DType::boolean:
    return bool_value(element<std::uint8_t>(tensor) != 0);
  case DType::int32:
    return int_value(element<std::int32_t>(tensor));
  case DType::int64:
    return int_value(element<std::int64_t>(tensor));
  case DType::float32:
    return float_value(element<float>(tensor));
  case DType::float64:
    return float_value(element<double>(tensor));
  default:
    fail(Fault::input, "input '", tensor.name, "': expected a scalar as bool, int32, int64, float32 or float64, got ",
         tensor.dtype);
  }
}

template <class Test> bool any_variant(const Entry& entry, std::size_t input, Test test) {
  return std::ranges::any_of(entry.variants, [&](const Variant& variant) { return test(variant.inputs[input]); });
}

std::string joined(std::span<const std::string> names) {
  std::string list;
  for (const std::string& name : names) {
    list += (list.empty() ? "" : ", ") + name;
  }
  return list;
}

std::string input_list(const Entry& entry) { return concat(entry.name, '(', joined(entry.inputs), ')'); }

void serve_host_ops(const Model& model, const Options& options) {
  if (options.libtorch.empty()) {
    if (!options.extensions.empty() || !options.host_ops.empty()) {
      fail(Fault::argument, options.extensions.empty() ? "--host-ops" : "--extension", " needs --libtorch");
    }
    return;
  }
  const auto texts = [](const std::vector<std::string>& strings) {
    std::vector<const char*> found(strings.size());
    std::ranges::transform(strings, found.begin(), [](const std::string& text) { return text.c_str(); });
    return found;
  };
  const std::vector<const char*> extensions = texts(options.extensions);
  const std::vector<const char*> ops = texts(options.host_ops);
  const ingot_torch_options bridge{
      sizeof(bridge), options.libtorch.c_str(), extensions.data(), extensions.size(), ops.data(), ops.size()};
  if (const ingot_status status = ingot_torch_register(model.get(), &bridge); status != INGOT_OK) {
    throw Exception(status, ingot_torch_last_error());
  }
}

} // namespace

Model load_model(const Options& options) {
  Model model(options.package, {.device = options.device.empty() ? nullptr : options.device.c_str(),
                                .weights = options.weights.empty() ? nullptr : options.weights.c_str(),
                                .no_graphs = options.no_graphs ? 1U : 0U,
                                .max_memory = options.max_memory});
  if (options.seed) {
    model.seed(*options.seed);
  }
  serve_host_ops(model, options);
  return model;
}

Call::Call(const Model& model, const Options& options) : model_(model), device_(model.device()), stream_(device_) {
  if (!options.entry.empty()) {
    entry_ = model.find_entry(options.entry);
  } else if (ingot_model_find_entry(model.get(), "forward", &entry_) != INGOT_OK) {
    entry_ = 0;
  }
  entry_name_ = model.entry(entry_).name;
  // Only the plan says which inputs are scalars, and which may stay on the host.
  read_inputs(model.get()->model->plan().entries.at(entry_), options.inputs);
}

void Call::read_inputs(const Entry& entry, std::span<const std::string> sources) {
  inputs_ = ingot::run::default_inputs(entry);
  std::vector<std::string> required;
  for (std::size_t i = 0; i < inputs_.size(); ++i) {
    if (inputs_[i].kind == INGOT_NONE &&
        !any_variant(entry, i, [](const Input& input) { return input.kind == ValueKind::none; })) {
      required.push_back(entry.inputs[i]);
    }
  }
  const auto& tensors = files_.emplace(sources, entry.inputs, required).tensors();
  for (const std::string& name : required) {
    if (!tensors.contains(name)) {
      fail(Fault::input, input_list(entry), " needs the input '", name, "', ",
           sources.empty()
               ? "but there is no --inputs file"
               : concat("which is not in ", joined(sources), ". For a .npy file, say --inputs ", name, "=FILE"));
    }
  }
  bool complete = true;
  for (std::size_t i = 0; i < inputs_.size(); ++i) {
    if (const auto given = tensors.find(entry.inputs[i]); given != tensors.end()) {
      inputs_[i] = place(given->second.tensor, entry, i);
    } else {
      complete = false;
    }
  }
  for (const auto& [name, given] : tensors) {
    if (std::ranges::find(entry.inputs, name) == entry.inputs.end()) {
      const std::string message = concat(input_list(entry), " has no input '", name, "'");
      // It may be the misspelt name of the input that would be left at its default.
      if (!complete) {
        fail(Fault::input, given.path, ": ", message);
      }
      std::cerr << "ingot: warning: " << plain_text(message) << '\n';
    }
  }
}

ingot_value Call::place(const StoredTensor& tensor, const Entry& entry, std::size_t index) {
  const auto is_scalar = [](const Input& input) {
    return input.kind != ValueKind::tensor && input.kind != ValueKind::none;
  };
  const auto is_like = [&](const Input& input) {
    return input.kind == ValueKind::tensor && input.dtype == tensor.dtype && input.sizes.empty();
  };
  if (tensor.sizes.empty() && any_variant(entry, index, is_scalar) && !any_variant(entry, index, is_like)) {
    return to_scalar(tensor);
  }
  const auto needs_device = [](const Input& input) { return input.kind == ValueKind::tensor && !input.host; };
  const ingot_device device = any_variant(entry, index, needs_device) ? device_ : host;
  // A copy on the CPU too: the model may write it, and the file need not align it.
  const Memory& memory = memory_.emplace_back(device, tensor.bytes);
  const ingot_dtype dtype{info_of(tensor.dtype).dlpack_code, static_cast<std::uint8_t>(8 * size_of(tensor.dtype)), 1};
  return tensor_value(memory.data(), device, dtype, tensor.sizes);
}

std::map<std::string, ingot_value> Call::written_inputs() const {
  const ingot_entry_info entry = model_.entry(entry_);
  std::map<std::string, ingot_value> written;
  for (std::size_t i = 0; i < inputs_.size(); ++i) {
    if (entry.input_written[i] != 0 && inputs_[i].kind == INGOT_TENSOR) {
      written.emplace(entry.input_names[i], inputs_[i]);
    }
  }
  return written;
}

void Call::run() { model_.call(entry_, inputs_, results_, {.stream = stream_.get(), .sole_thread = 1, .wait = 1}); }

} // namespace ingot::cli
