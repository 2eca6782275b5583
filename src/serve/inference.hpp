#pragma once

// The bodies of the protocol's inference request and response, in JSON and with binary tensors.

#include "batch/request.hpp"
#include "serve/http.hpp"
#include "serve/interface.hpp"

namespace ingot::serve {

struct InferenceRequest {
  struct Input {
    std::string name;
    std::optional<DType> dtype;
    std::optional<std::vector<std::int64_t>> shape;
    std::optional<std::int64_t> binary_size;
    std::optional<std::vector<std::int64_t>> nesting; ///< the lengths of the lists in `data`, outermost first
    std::string data;
  };
  struct Output {
    std::string name;
    std::optional<bool> binary;
  };

  std::optional<std::string> id;
  std::vector<Input> inputs;
  std::vector<Output> outputs; ///< none stands for all
  bool binary_outputs = false;
  std::optional<std::string> sequence; ///< empty if the client gave a number
  bool sequence_start = false;
  bool sequence_end = false;
};

/// Reads the JSON, in one pass and with no tree. Throws a Refusal.
InferenceRequest read_json(std::string_view json, Share& share);

/// One inference, from the bytes of its request to those of its response.
class Inference {
public:
  /// Throws a Refusal. The HTTP request must outlive it.
  explicit Inference(const HttpRequest& http);
  Inference(const Inference&) = delete;
  Inference& operator=(const Inference&) = delete;
  ~Inference() = default;

  [[nodiscard]] const InferenceRequest& given() const { return given_; }
  /// What to give the entry's batcher. Throws Fault::input for names that the entry lacks.
  batch::Request& bind(const Interface& interface);
  /// Once the batcher has returned.
  HttpResponse respond(std::string_view model, const Interface& interface);

private:
  struct Wanted {
    std::size_t index;
    bool binary;
  };

  [[nodiscard]] static NamedTensor tensor_of(const InferenceRequest::Input& input, std::string_view& binary);
  void place(std::size_t index, ingot_tensor& output);

  Share& share_;
  InferenceRequest given_;
  std::vector<NamedTensor> tensors_;
  std::vector<ingot_value> values_;
  std::vector<Wanted> wanted_;
  std::vector<std::string> results_;
  std::size_t json_bytes_ = 0; ///< the most that the outputs' elements take
  batch::Request request_;
};

/// Such as "[2,-1]".
std::string json_shape(std::span<const std::int64_t> shape);

} // namespace ingot::serve
