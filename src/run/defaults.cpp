#include "run/defaults.hpp"

#include <ingot/ingot.hpp>

#include "base/json.hpp"

namespace ingot::run {
namespace {

ingot_value to_scalar(const Json& json) {
  if (json.is_null()) {
    return none_value();
  }
  if (json.is_bool()) {
    return bool_value(json.boolean());
  }
  return json.is_integer() ? int_value(json.integer()) : float_value(json.real());
}

void list_leaves(const Json& tree, std::size_t count, std::vector<std::size_t>& leaves) {
  if (tree.is_integer()) {
    leaves.push_back(static_cast<std::size_t>(tree.integer(0, static_cast<std::int64_t>(count) - 1)));
    return;
  }
  for (const std::string_view key : {"tuple", "list", "dict", "object"}) {
    if (const auto children = tree.find(key)) {
      for (const Json& child : children->items()) {
        list_leaves(key == "tuple" || key == "list" ? child : child.items(2, 2)[1], count, leaves);
      }
    }
  }
}

} // namespace

std::vector<ingot_value> default_inputs(const Entry& entry) {
  std::vector<ingot_value> inputs(entry.inputs.size(), none_value());
  const JsonDocument signature(entry.signature, "the signature of " + entry.name);
  if (signature.root().is_null()) {
    return inputs;
  }
  for (const Json& parameter : signature.root().at("parameters").items()) {
    if (const auto defaults = parameter.find("default"); defaults && !parameter.flag("required")) {
      std::vector<std::size_t> leaves;
      list_leaves(parameter.at("tree"), inputs.size(), leaves);
      const std::vector<Json> values = defaults->items(leaves.size(), leaves.size());
      for (std::size_t i = 0; i < leaves.size(); ++i) {
        inputs[leaves[i]] = to_scalar(values[i]);
      }
    }
  }
  return inputs;
}

} // namespace ingot::run
