#include "plan/fields.hpp"

namespace ingot {
namespace {

/// An axis that the input has wherever it is a tensor.
std::uint32_t read_input_axis(const Json& json, const Entry& entry, std::size_t index) {
  for (const Variant& variant : entry.variants) {
    if (const Input& input = variant.inputs[index]; input.kind != ValueKind::none) {
      read_index(json, input.sizes.size(), "axis");
    }
  }
  return json.index();
}

Batching::Input read_batched_input(const Json& json, const Entry& entry, std::size_t index) {
  Batching::Input input;
  if (json.is_null()) {
    return input;
  }
  input.axis = read_input_axis(json.at("axis"), entry, index);
  if (const auto padded = json.find("padded")) {
    input.padded = padded->map([&](const Json& axis) { return read_input_axis(axis, entry, index); }, 0, kMaxAxes);
    if (std::ranges::count(input.padded, *input.axis) != 0) {
      padded->reject("expected axes other than the joined one");
    }
    std::ranges::transform(json.at("filler").items(1, input.filler.size()), input.filler.begin(),
                           [](const Json& byte) { return static_cast<std::byte>(byte.integer(0, 255)); });
  }
  if (const auto describes = json.find("describes")) {
    input.describes =
        read_choice<Batching::Describes>(*describes, {"nothing", "lengths", "starts", "offsets"}, "description");
    input.described = read_index(json.at("described"), entry.inputs.size(), "input");
    for (const Variant& variant : entry.variants) {
      const Input& own = variant.inputs[index];
      if (own.sizes.size() != 1 || (own.dtype != DType::int32 && own.dtype != DType::int64)) {
        describes->reject("expected a vector of int32 or int64");
      }
    }
  }
  return input;
}

void check_variant(const Json& json, const Batching& batching, const Variant& variant) {
  if (variant.outputs.size() != batching.outputs.size()) {
    json.reject("expected an axis for each of ", variant.outputs.size(), " output(s)");
  }
  for (std::size_t i = 0; i < variant.outputs.size(); ++i) {
    if (batching.outputs[i] >= variant.outputs[i].sizes.size()) {
      json.reject("output ", i, " has no axis ", batching.outputs[i]);
    }
  }
  if (std::ranges::any_of(variant.inputs, &Input::written)) {
    json.reject("requests can't combine where an input is written");
  }
}

} // namespace

Batching read_batching(const Json& json, const Entry& entry) {
  Batching batching;
  for (const Json& item : json.at("inputs").items(entry.inputs.size(), entry.inputs.size())) {
    batching.inputs.push_back(read_batched_input(item, entry, batching.inputs.size()));
  }
  const auto check_joined = [&](std::uint32_t index) {
    const auto is_tensor = [&](const Variant& variant) { return variant.inputs[index].kind == ValueKind::tensor; };
    if (!batching.inputs[index].axis || !std::ranges::all_of(entry.variants, is_tensor)) {
      json.reject("expected input ", index, " to be a tensor with a joined axis");
    }
    return index;
  };
  const auto read_joined = [&](const Json& item) {
    return check_joined(read_index(item, entry.inputs.size(), "input"));
  };
  for (const Batching::Input& input : batching.inputs) {
    if (input.describes != Batching::Describes::nothing) {
      check_joined(input.described);
    }
  }
  batching.rows = read_joined(json.at("rows"));
  batching.tokens = json.at("tokens").map(read_joined, 0, entry.inputs.size());
  batching.outputs = json.at("outputs").map([](const Json& item) { return item.index(); });
  for (const Variant& variant : entry.variants) {
    check_variant(json, batching, variant);
  }
  return batching;
}

} // namespace ingot
