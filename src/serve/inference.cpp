#include "serve/inference.hpp"

#include <charconv>

#include "base/json.hpp"
#include "run/tensor.hpp"
#include "serve/elements.hpp"

namespace ingot::serve {
namespace {

std::size_t json_length(const HttpRequest& http) {
  if (!http.json_length) {
    return http.body.size();
  }
  std::size_t length = 0;
  const std::string_view text = *http.json_length;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), length);
  if (error != std::errc() || end != text.data() + text.size() || length == 0 || length > http.body.size()) {
    refuse(400, "Inference-Header-Content-Length: expected the length of the JSON, from 1 to the body's ",
           http.body.size());
  }
  return length;
}

DType dtype_in(const ingot_tensor& tensor) { return *dtype_from_dlpack(tensor.dtype.code, tensor.dtype.bits); }

} // namespace

std::string json_shape(std::span<const std::int64_t> shape) {
  std::string json = "[";
  for (const std::int64_t size : shape) {
    json += (json.size() == 1 ? "" : ",") + std::to_string(size);
  }
  return json + ']';
}

Inference::Inference(const HttpRequest& http) : share_(http.share) {
  const std::size_t length = json_length(http);
  given_ = read_json(http.body.substr(0, length), share_);
  std::string_view binary = http.body.substr(length);
  for (const InferenceRequest::Input& input : given_.inputs) {
    tensors_.push_back(tensor_of(input, binary));
  }
  if (!binary.empty()) {
    refuse(400, "the body has ", binary.size(), " bytes more than the inputs' binary_data_size add up to");
  }
}

NamedTensor Inference::tensor_of(const InferenceRequest::Input& input, std::string_view& binary) {
  if (input.name.empty() || !input.dtype || !input.shape ||
      input.binary_size.has_value() == input.nesting.has_value()) {
    refuse(400, "input '", input.name,
           "': expected a name, a datatype, a shape, and either data or a binary_data_size");
  }
  const std::vector<std::int64_t>& shape = *input.shape;
  const std::int64_t item = size_of(*input.dtype);
  // An empty tensor's other sizes are bounded too, since they become strides.
  std::int64_t bytes = item;
  for (const std::int64_t size : shape) {
    if (__builtin_mul_overflow(bytes, std::max<std::int64_t>(size, 1), &bytes) || (bytes >> 48) != 0) {
      refuse(400, "input '", input.name, "': the shape ", print_shape(shape), " is too large");
    }
  }
  bytes = std::ranges::count(shape, 0) != 0 ? 0 : bytes;

  std::string_view data = input.data;
  if (input.binary_size) {
    if (*input.binary_size != bytes || std::cmp_greater(bytes, binary.size())) {
      refuse(400, "input '", input.name, "': expected ", bytes, " bytes for the shape ", print_shape(shape),
             ", but binary_data_size is ", *input.binary_size, " and the body has ", binary.size(), " left");
    }
    data = binary.substr(0, static_cast<std::size_t>(bytes));
    binary.remove_prefix(data.size());
    if (*input.dtype == DType::boolean &&
        data.find_first_not_of(std::string_view("\0\1", 2)) != std::string_view::npos) {
      refuse(400, "input '", input.name, "': expected each byte of a BOOL to be 0 or 1");
    }
  } else if (std::cmp_not_equal(data.size(), bytes) ||
             (input.nesting->size() > 1 && bytes != 0 && *input.nesting != shape)) {
    refuse(400, "input '", input.name, "': expected data that is flat or nested to have the shape ", print_shape(shape),
           ", got ", print_shape(*input.nesting));
  }
  void* const address = const_cast<char*>(data.data()); // NOLINT(*-const-cast): a batcher never writes an input.
  const auto rank = static_cast<std::int32_t>(shape.size());
  return {input.name, {address, {INGOT_DEVICE_CPU, 0}, rank, run::to_api(*input.dtype), shape.data(), nullptr, 0}};
}

batch::Request& Inference::bind(const Interface& interface) {
  values_ = interface.bind(tensors_);
  for (const InferenceRequest::Output& output : given_.outputs) {
    const std::size_t index = interface.find_output(output.name);
    if (std::ranges::count(wanted_, index, &Wanted::index) != 0) {
      fail(Fault::input, "output '", output.name, "' is asked for more than once");
    }
    wanted_.push_back({index, output.binary.value_or(given_.binary_outputs)});
  }
  for (std::size_t index = 0; given_.outputs.empty() && index < interface.outputs().size(); ++index) {
    wanted_.push_back({index, given_.binary_outputs});
  }
  results_.resize(interface.outputs().size());
  request_.inputs = values_;
  request_.place = [this](std::size_t index, ingot_tensor& output) { place(index, output); };
  return request_;
}

void Inference::place(std::size_t index, ingot_tensor& output) {
  const auto wanted = std::ranges::find(wanted_, index, &Wanted::index);
  if (wanted == wanted_.end()) {
    return;
  }
  const auto bytes = static_cast<std::size_t>(batch::bytes_of(output));
  share_.take(bytes);
  if (!wanted->binary) {
    const std::size_t text = bytes / (output.dtype.bits / 8U) * width_of(dtype_in(output));
    share_.take(text);
    json_bytes_ += text;
  }
  results_[index].resize(bytes);
  output.data = results_[index].data();
}

HttpResponse Inference::respond(std::string_view model, const Interface& interface) {
  HttpResponse response;
  std::string& json = response.text;
  json.reserve(json_bytes_ + (512 * (wanted_.size() + 4)));
  json.append(R"({"model_name":)").append(json_text(model)).append(R"(,"model_version":"1",)");
  if (given_.id) {
    json.append(R"("id":)").append(json_quote(*given_.id)).append(",");
  }
  json += R"("outputs":[)";
  for (const auto& [index, binary] : wanted_) {
    const std::string& name = interface.outputs()[index].name;
    if (index >= request_.outputs.size()) {
      if (!given_.outputs.empty()) {
        fail(Fault::input, "these inputs give no output '", name, "'");
      }
      break;
    }
    const ingot_tensor tensor = as_tensor(request_.outputs[index]);
    if (request_.outputs[index].kind != INGOT_TENSOR) {
      results_[index].assign(static_cast<const char*>(tensor.data), tensor.dtype.bits / 8U);
    }
    json.append(json.back() == '[' ? "" : ",").append(R"({"name":)").append(json_quote(name));
    json.append(R"(,"datatype":")").append(datatype_of(dtype_in(tensor)));
    json.append(R"(","shape":)").append(json_shape(run::sizes_of(tensor)));
    if (binary) {
      json.append(R"(,"parameters":{"binary_data_size":)").append(std::to_string(results_[index].size())).append("}}");
      response.binary.push_back(std::move(results_[index]));
    } else {
      write_elements(dtype_in(tensor), results_[index], json.append(R"(,"data":[)"));
      json += "]}";
    }
  }
  json += "]}";
  return response;
}

} // namespace ingot::serve
