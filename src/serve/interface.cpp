#include "serve/interface.hpp"

#include <algorithm>
#include <cstring>
#include <set>

#include "base/json.hpp"
#include "run/defaults.hpp"
#include "run/tensor.hpp"

namespace ingot::serve {
namespace {

/// Indexed by DType.
constexpr std::array<std::string_view, kDTypes.size()> kDatatypes{
    "BOOL", "INT8", "INT16", "INT32", "INT64", "UINT8", "UINT16", "UINT32", "UINT64", "FP16", "BF16", "FP32", "FP64"};

DType dtype_for(ValueKind kind, DType of_tensor) {
  return kind == ValueKind::integer   ? DType::int64
         : kind == ValueKind::real    ? DType::float64
         : kind == ValueKind::boolean ? DType::boolean
                                      : of_tensor;
}

/// Widens the port, or makes it, so that it covers this variant's input or output too.
template <class Value>
void cover(std::optional<Port>& port, const Value& value, const Exprs& exprs, const Entry& entry) {
  if (value.kind == ValueKind::none) {
    return;
  }
  Port own{{}, dtype_for(value.kind, value.dtype), {}};
  if (datatype_of(own.dtype).empty()) {
    fail(Fault::package, "entry '", entry.name, "' takes or returns ", own.dtype,
         ", which the protocol has no name for");
  }
  for (const ExprId size : value.sizes) {
    own.shape.push_back(exprs.literal(size).value_or(-1));
  }
  port = port.value_or(own);
  for (std::size_t axis = 0; axis < port->shape.size(); ++axis) {
    const bool same = own.shape.size() == port->shape.size() && own.shape[axis] == port->shape[axis];
    port->shape[axis] = same ? port->shape[axis] : -1;
  }
}

void name_leaves(const Json& tree, const std::string& path, std::vector<std::string>& names) {
  if (tree.is_integer()) {
    std::string& name = names[static_cast<std::size_t>(tree.integer(0, std::ssize(names) - 1))];
    name = name.empty() ? path : name;
    return;
  }
  for (const std::string_view kind : {"dict", "object", "tuple", "list"}) {
    const bool keyed = kind == "dict" || kind == "object";
    const auto children = keyed || !path.empty() ? tree.find(kind) : std::nullopt;
    std::size_t position = 0;
    for (const Json& child : children ? children->items() : std::vector<Json>()) {
      const std::vector<Json> pair = keyed ? child.items(2, 2) : std::vector{child, child};
      const std::string key = !keyed                ? std::to_string(position++)
                              : pair[0].is_string() ? pair[0].string()
                                                    : pair[0].dump();
      name_leaves(pair[1], path.empty() ? key : concat(path, '.', key), names);
    }
  }
}

std::vector<std::string> output_names(const Entry& entry, std::size_t count) {
  std::vector<std::string> names(count);
  const std::string& tree = entry.variants.front().result;
  if (tree != "null" && std::ranges::count(entry.variants, tree, &Variant::result) == std::ssize(entry.variants)) {
    name_leaves(JsonDocument(tree, "the result of " + entry.name).root(), "", names);
  }
  if (const std::set distinct(names.begin(), names.end()); distinct.size() < count || distinct.contains("")) {
    std::ranges::generate(names, [index = 0]() mutable { return concat("output", index++); });
  }
  return names;
}

template <class Number> Number element_of(const ingot_tensor& tensor) {
  Number value{};
  std::memcpy(&value, run::data_of(tensor), sizeof(value));
  return value;
}

ingot_value to_number(const NamedTensor& given) {
  const ingot_tensor& tensor = given.tensor;
  if (std::ranges::count(run::sizes_of(tensor), 1) == tensor.ndim) {
    if (run::has_dtype(tensor, DType::boolean)) {
      return {INGOT_BOOL, {.integer = element_of<std::uint8_t>(tensor) != 0 ? 1 : 0}};
    }
    if (const bool wide = run::has_dtype(tensor, DType::int64); wide || run::has_dtype(tensor, DType::int32)) {
      return {INGOT_INT, {.integer = wide ? element_of<std::int64_t>(tensor) : element_of<std::int32_t>(tensor)}};
    }
    if (const bool wide = run::has_dtype(tensor, DType::float64); wide || run::has_dtype(tensor, DType::float32)) {
      return {INGOT_FLOAT, {.real = wide ? element_of<double>(tensor) : element_of<float>(tensor)}};
    }
  }
  fail(Fault::input, "input '", given.name, "': expected one element of BOOL, INT32, INT64, FP32 or FP64, got ",
       run::print(tensor.dtype), print_shape(run::sizes_of(tensor)));
}

std::string listed(std::span<const Port> ports) {
  std::string list;
  for (const Port& port : ports) {
    list += concat(list.empty() ? "'" : ", '", port.name, "'");
  }
  return list.empty() ? "none" : list;
}

} // namespace

std::string_view datatype_of(DType dtype) { return kDatatypes[static_cast<std::size_t>(dtype)]; }

std::optional<DType> dtype_of(std::string_view datatype) {
  const auto* found = std::ranges::find(kDatatypes, datatype);
  return datatype.empty() || found == kDatatypes.end() ? std::nullopt
                                                       : std::optional(static_cast<DType>(found - kDatatypes.begin()));
}

Interface::Interface(const Entry& entry) : entry_(entry), defaults_(run::default_inputs(entry)) {
  std::vector<std::optional<Port>> outputs;
  for (const Variant& variant : entry.variants) {
    outputs.resize(std::max(outputs.size(), variant.outputs.size()));
    for (std::size_t i = 0; i < variant.outputs.size(); ++i) {
      cover(outputs[i], variant.outputs[i], variant.exprs, entry);
    }
  }
  for (std::string& name : output_names(entry, outputs.size())) {
    outputs_.push_back(*outputs[outputs_.size()]);
    outputs_.back().name = std::move(name);
  }
  for (std::size_t i = 0; i < entry.inputs.size(); ++i) {
    std::optional<Port> port;
    bool optional = defaults_[i].kind != INGOT_NONE;
    for (const Variant& variant : entry.variants) {
      cover(port, variant.inputs[i], variant.exprs, entry);
      optional |= variant.inputs[i].kind == ValueKind::none;
    }
    if (port) {
      inputs_.push_back({entry.inputs[i], port->dtype, port->shape, optional});
    }
  }
}

bool Interface::is_number(std::string_view name) const {
  const auto index = static_cast<std::size_t>(std::ranges::find(entry_.inputs, name) - entry_.inputs.begin());
  return index < entry_.inputs.size() &&
         std::ranges::none_of(
             entry_.variants, [&](const Variant& variant) { return variant.inputs[index].kind == ValueKind::tensor; });
}

std::vector<ingot_value> Interface::bind(std::span<const NamedTensor> given) const {
  std::vector<ingot_value> values = defaults_;
  for (const NamedTensor& input : given) {
    if (std::ranges::count(inputs_, input.name, &Port::name) == 0) {
      fail(Fault::input, "there is no input '", input.name, "'; the inputs are ", listed(inputs_));
    }
    if (std::ranges::count(given, input.name, &NamedTensor::name) > 1) {
      fail(Fault::input, "input '", input.name, "' is given more than once");
    }
    const auto index = static_cast<std::size_t>(std::ranges::find(entry_.inputs, input.name) - entry_.inputs.begin());
    values[index] = is_number(input.name) ? to_number(input) : ingot_value{INGOT_TENSOR, {.tensor = input.tensor}};
  }
  for (const Port& port : inputs_) {
    if (!port.optional && std::ranges::count(given, port.name, &NamedTensor::name) == 0) {
      fail(Fault::input, "input '", port.name, "' is missing");
    }
  }
  return values;
}

std::size_t Interface::find_output(std::string_view name) const {
  const auto found = std::ranges::find(outputs_, name, &Port::name);
  if (found == outputs_.end()) {
    fail(Fault::input, "there is no output '", name, "'; the outputs are ", listed(outputs_));
  }
  return static_cast<std::size_t>(found - outputs_.begin());
}

ingot_tensor as_tensor(ingot_value& value) {
  if (value.kind == INGOT_TENSOR) {
    return value.as.tensor;
  }
  // A bool's one byte is the integer's lowest.
  const DType dtype = value.kind == INGOT_INT    ? DType::int64
                      : value.kind == INGOT_BOOL ? DType::boolean
                                                 : DType::float64;
  return {&value.as, {INGOT_DEVICE_CPU, 0}, 0, run::to_api(dtype), nullptr, nullptr, 0};
}

} // namespace ingot::serve
