#include <nlohmann/json.hpp>

#include "base/shape.hpp"
#include "serve/elements.hpp"
#include "serve/inference.hpp"

namespace ingot::serve {
namespace {

constexpr std::size_t kMaxDepth = 32;
constexpr std::size_t kMaxTensors = 1024;
constexpr std::size_t kMaxText = 256;
/// The library keeps the text since the last number or string, and copies it for an error.
constexpr std::size_t kParserCopies = 3;

/// What the array or object that is being read is.
enum class Place : std::uint8_t {
  outside,
  request,
  parameters,
  inputs,
  input,
  input_parameters,
  shape,
  data,
  outputs,
  output,
  output_parameters,
  ignored
};

struct Child {
  Place parent;
  std::string_view key; ///< empty for an array's element
  Place place;
  bool is_object;
};

constexpr auto kChildren = std::to_array<Child>({
    {Place::outside, "", Place::request, true},
    {Place::request, "parameters", Place::parameters, true},
    {Place::request, "inputs", Place::inputs, false},
    {Place::request, "outputs", Place::outputs, false},
    {Place::inputs, "", Place::input, true},
    {Place::input, "parameters", Place::input_parameters, true},
    {Place::input, "shape", Place::shape, false},
    {Place::input, "data", Place::data, false},
    {Place::data, "", Place::data, false},
    {Place::outputs, "", Place::output, true},
    {Place::output, "parameters", Place::output_parameters, true},
});

/// The handler of nlohmann's SAX parser. Members that the protocol does not define are ignored.
class Reader {
public:
  /// `earlier` is what a first pass found, if some data came before its datatype.
  Reader(Share& share, const InferenceRequest* earlier) : share_(share), earlier_(earlier) {}

  InferenceRequest request;
  bool incomplete = false;

  bool null() { return atom({}); }
  bool boolean(bool value) { return atom(value); }
  bool number_integer(std::int64_t value) { return atom(value); }
  bool number_unsigned(std::uint64_t value) {
    return value > INT64_MAX ? atom(value) : atom(static_cast<std::int64_t>(value));
  }
  bool number_float(double value, const std::string& /*text*/) { return atom(value); }
  bool string(const std::string& value) { return atom(std::string_view(value)); }
  static bool binary(const nlohmann::json::binary_t& /*value*/) { return false; }
  bool start_object(std::size_t /*count*/) { return open(true); }
  bool start_array(std::size_t /*count*/) { return open(false); }
  bool end_object() { return close(); }
  bool end_array() { return close(); }
  bool key(const std::string& name) {
    key_.assign(name, 0, kMaxText);
    const Place place = levels_.back().place;
    if ((place == Place::input_parameters || place == Place::output_parameters) &&
        (key_ == "shared_memory_region" || key_ == "classification")) {
      refuse(400, "the parameter '", key_, "' is not supported");
    }
    return true;
  }
  static bool parse_error(std::size_t position, const std::string& /*token*/, const nlohmann::json::exception& error) {
    const std::string_view text = error.what();
    refuse(400, "the body is not valid JSON at byte ", position, ": ", text.substr(text.find("] ") + 2, 200));
  }

private:
  struct Level {
    Place place;
    bool is_object;
    std::int64_t count = 0;
  };

  [[nodiscard]] const Child* expected() const {
    const std::string_view key = levels_.back().is_object ? std::string_view(key_) : "";
    const auto* found = std::ranges::find_if(
        kChildren, [&](const Child& child) { return child.parent == levels_.back().place && child.key == key; });
    return found != kChildren.end() ? found : nullptr;
  }

  [[noreturn]] void reject(std::string_view wanted) const {
    const bool inside = std::ranges::count(levels_, Place::input, &Level::place) != 0;
    const std::size_t index = request.inputs.size() - 1;
    const std::string name = inside ? (earlier_ != nullptr ? *earlier_ : request).inputs[index].name : "";
    refuse(400,
           !inside        ? ""
           : name.empty() ? concat("input ", index, ": ")
                          : concat("input '", name, "': "),
           "expected ", wanted, levels_.size() == 1 ? "" : concat(" in '", key_, "'"));
  }

  template <class Value> Value& once(std::optional<Value>& field) const {
    if (field) {
      refuse(400, "'", key_, "' is given twice");
    }
    return field.emplace();
  }

  bool open(bool is_object) {
    if (levels_.size() > kMaxDepth) {
      refuse(400, "the JSON is nested more than ", kMaxDepth, " deep");
    }
    const Child* child = expected();
    if (child == nullptr) {
      field(0.5); // No field that is read may be a fraction, so this refuses an array or an object there.
    } else if (child->is_object != is_object) {
      reject(child->is_object ? "an object" : "an array");
    }
    const Place place = child != nullptr ? child->place : Place::ignored;
    if (request.inputs.size() + request.outputs.size() >= kMaxTensors &&
        (place == Place::input || place == Place::output)) {
      refuse(400, "expected at most ", kMaxTensors, " inputs and outputs");
    }
    if (place == Place::input) {
      request.inputs.emplace_back();
    } else if (place == Place::output) {
      request.outputs.emplace_back();
    } else if (place == Place::shape) {
      once(request.inputs.back().shape);
    } else if (place == Place::data) {
      open_data(request.inputs.back());
    }
    ++levels_.back().count;
    levels_.push_back({place, is_object});
    return true;
  }

  void open_data(InferenceRequest::Input& input) {
    if (depth_ == 0) {
      once(input.nesting);
      dtype_ = earlier_ != nullptr ? earlier_->inputs[request.inputs.size() - 1].dtype : input.dtype;
      incomplete |= !dtype_;
      has_elements_ = false;
    }
    if (++depth_ > input.nesting->size()) {
      if (has_elements_) {
        reject("nested lists of equal lengths");
      }
      input.nesting->push_back(-1);
    }
  }

  bool close() {
    if (levels_.back().place == Place::data) {
      std::int64_t& length = (*request.inputs.back().nesting)[--depth_];
      if (length != -1 && length != levels_.back().count) {
        reject("nested lists of equal lengths");
      }
      length = levels_.back().count;
    }
    levels_.pop_back();
    return true;
  }

  bool atom(const Atom& value) {
    Level& level = levels_.back();
    if (level.place == Place::data) {
      element(value, request.inputs.back());
    } else if (const Child* child = expected(); child == nullptr) {
      field(value);
    } else if (value.index() != 0 || child->key.empty()) {
      reject(child->is_object ? "an object" : "an array");
    }
    ++level.count;
    return true;
  }

  void element(const Atom& value, InferenceRequest::Input& input) {
    has_elements_ = true;
    if (depth_ != input.nesting->size()) {
      reject("nested lists of equal lengths");
    }
    if (dtype_) {
      share_.grow(input.data, sizeof(std::uint64_t), SIZE_MAX);
      if (!read_element(*dtype_, value, input.data)) {
        reject(
            concat("element ", std::ssize(input.data) / size_of(*dtype_), " to be a value of ", datatype_of(*dtype_)));
      }
    }
  }

  template <class Type> Type get(const Atom& value, std::string_view wanted) const {
    if (!std::holds_alternative<Type>(value)) {
      reject(wanted);
    }
    return std::get<Type>(value);
  }
  [[nodiscard]] bool flag(const Atom& value) const { return get<bool>(value, "true or false"); }
  [[nodiscard]] std::string text(const Atom& value) const {
    const auto found = get<std::string_view>(value, "a string");
    if (found.size() > kMaxText) {
      reject(concat("at most ", kMaxText, " bytes"));
    }
    return std::string(found);
  }
  [[nodiscard]] std::int64_t size(const Atom& value) const {
    const auto found = get<std::int64_t>(value, "a whole number");
    if (found < 0) {
      reject("a number that is not negative");
    }
    return found;
  }

  void field(const Atom& value) {
    const Place place = levels_.back().place;
    const auto is = [&](Place wanted, std::string_view key) {
      return place == wanted && key_ == key && value.index() != 0;
    };
    if (place == Place::shape) {
      if (std::cmp_equal(levels_.back().count, kMaxAxes)) {
        reject(concat("at most ", kMaxAxes, " axes"));
      }
      request.inputs.back().shape->push_back(size(value));
    } else if (is(Place::input, "name")) {
      request.inputs.back().name = text(value);
    } else if (is(Place::input, "datatype")) {
      const std::optional<DType> dtype = dtype_of(text(value));
      if (!dtype) {
        reject("BOOL, INT8 to INT64, UINT8 to UINT64, FP16 to FP64 or BF16");
      }
      once(request.inputs.back().dtype) = *dtype;
    } else if (is(Place::input_parameters, "binary_data_size")) {
      once(request.inputs.back().binary_size) = size(value);
    } else if (is(Place::output, "name")) {
      request.outputs.back().name = text(value);
    } else if (is(Place::output_parameters, "binary_data")) {
      request.outputs.back().binary = flag(value);
    } else if (is(Place::request, "id")) {
      request.id = text(value);
    } else if (is(Place::parameters, "binary_data_output")) {
      request.binary_outputs = flag(value);
    } else if (is(Place::parameters, "sequence_id")) {
      request.sequence = std::holds_alternative<std::string_view>(value) ? text(value) : "";
    } else if (is(Place::parameters, "sequence_start")) {
      request.sequence_start = flag(value);
    } else if (is(Place::parameters, "sequence_end")) {
      request.sequence_end = flag(value);
    }
  }

  Share& share_;
  const InferenceRequest* earlier_;
  std::vector<Level> levels_{{Place::outside, false}};
  std::string key_;
  // Of the `data` that is being read:
  std::optional<DType> dtype_;
  std::size_t depth_ = 0;
  bool has_elements_ = false;
};

} // namespace

InferenceRequest read_json(std::string_view json, Share& share) {
  // The library would take a zero byte for the end.
  if (const std::size_t zero = json.find('\0'); zero != std::string_view::npos) {
    refuse(400, "the body is not valid JSON at byte ", zero, ". Binary tensors need Inference-Header-Content-Length");
  }
  share.take(kParserCopies * json.size());
  Reader first(share, nullptr);
  nlohmann::json::sax_parse(json.data(), json.data() + json.size(), &first);
  Reader second(share, &first.request);
  if (first.incomplete) {
    nlohmann::json::sax_parse(json.data(), json.data() + json.size(), &second);
  }
  share.give_back(kParserCopies * json.size());
  return std::move(first.incomplete ? second.request : first.request);
}

} // namespace ingot::serve
