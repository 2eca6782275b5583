#include "triton_backend/config.hpp"

#include <nlohmann/json.hpp>

#include "base/error.hpp"
#include "base/shape.hpp"
#include "batch/group.hpp"

namespace ingot::triton {
namespace {

using Document = nlohmann::json;

/// For an entry whose batch size has no bound, or a very high one.
constexpr std::int64_t kMostRows = 256;

bool has_rows_first(const Entry& entry, const serve::Interface& interface) {
  const Batching& batching = *entry.batching;
  const auto is_plain = [&](const serve::Port& port) {
    const auto index = std::ranges::find(entry.inputs, port.name) - entry.inputs.begin();
    const Batching::Input& rule = batching.inputs[static_cast<std::size_t>(index)];
    return rule.axis == 0 && rule.describes == Batching::Describes::nothing;
  };
  const auto has_rows = [&](const Variant& variant) {
    const ExprId rows = variant.inputs[batching.rows].sizes[0];
    const auto agrees = [&](const auto& value) { return value.sizes.empty() || value.sizes[0] == rows; };
    return std::ranges::all_of(variant.inputs, agrees) && std::ranges::all_of(variant.outputs, agrees);
  };
  return std::ranges::all_of(interface.inputs(), is_plain) && std::ranges::all_of(entry.variants, has_rows) &&
         std::ranges::count(batching.outputs, 0) == std::ssize(batching.outputs);
}

FirstAxis first_axis(const Document& config, const Entry& entry, const serve::Interface& interface) {
  if (config.value("max_batch_size", 0) == 0) {
    return FirstAxis::plain;
  }
  if (!entry.batching) {
    fail(Fault::argument, "max_batch_size is set, but entry '", entry.name, "' was exported without `batching`");
  }
  return has_rows_first(entry, interface) ? FirstAxis::rows : FirstAxis::added;
}

/// The server's tensors have at least one axis besides the batch's.
std::vector<std::int64_t> dims_of(const serve::Port& port, FirstAxis first) {
  std::vector dims(port.shape.begin() + (first == FirstAxis::rows ? 1 : 0), port.shape.end());
  return dims.empty() ? std::vector<std::int64_t>{1} : dims;
}

std::string data_type_of(const serve::Port& port) { return concat("TYPE_", serve::datatype_of(port.dtype)); }

void complete_tensors(Document& listed, std::span<const serve::Port> ports, FirstAxis first, bool inputs) {
  // Outputs that the config leaves out stay hidden, if it lists any.
  const bool add = inputs || listed.empty();
  for (const serve::Port& port : ports) {
    auto found =
        std::find_if(listed.begin(), listed.end(), [&](const Document& it) { return it["name"] == port.name; });
    const std::vector<std::int64_t> dims = dims_of(port, first);
    if (found == listed.end() && add) {
      listed.push_back({{"name", port.name}});
      found = std::prev(listed.end());
      if (inputs) {
        (*found)["optional"] = port.optional;
        (*found)["allow_ragged_batch"] = first != FirstAxis::plain && std::ranges::count(dims, -1) != 0;
      }
    }
    if (found != listed.end() && found->value("data_type", "TYPE_INVALID") == "TYPE_INVALID") {
      (*found)["data_type"] = data_type_of(port);
    }
    if (found != listed.end() && (*found)["dims"].empty()) {
      (*found)["dims"] = dims;
    }
  }
}

void check_tensors(const Document& listed, std::span<const serve::Port> ports, FirstAxis first, const char* kind) {
  for (const Document& tensor : listed) {
    const std::string name = tensor.at("name");
    const auto port = std::ranges::find(ports, name, &serve::Port::name);
    if (port == ports.end()) {
      fail(Fault::argument, "the config has the ", kind, " '", name, "', which the package lacks");
    }
    const std::vector<std::int64_t> dims = dims_of(*port, first);
    const auto fits = [](std::int64_t own, const Document& given) { return own == -1 || given == own || given == -1; };
    if (tensor.at("data_type") != data_type_of(*port) || tensor.contains("reshape") ||
        !std::equal(dims.begin(), dims.end(), tensor.at("dims").begin(), tensor.at("dims").end(), fits)) {
      fail(Fault::argument, kind, " '", name, "': expected ", data_type_of(*port), " with dims ", print_shape(dims),
           " and no reshape, got ", tensor.at("data_type").get<std::string>(), " with ", tensor.at("dims").dump());
    }
  }
}

} // namespace

Config::Config(std::string_view json) {
  const Document config = Document::parse(json);
  if (const std::string named = config.value("default_model_filename", ""); !named.empty()) {
    file = named;
  }
  const Document parameters = config.value("parameters", Document::object());
  for (const auto& [key, value] : parameters.items()) {
    if (key != "entry" && key != "weights") {
      fail(Fault::argument, "there is no parameter '", key, "', only 'entry' and 'weights'");
    }
    (key == "entry" ? entry : weights) = value.at("string_value");
  }
  max_batch_size = config.value("max_batch_size", 0);
}

std::string completed(std::string_view json, const Entry& entry) {
  Document config = Document::parse(json);
  const serve::Interface interface(entry);
  // A config that gives dims has said, by those, whether there is a batch axis.
  const bool open = std::all_of(config["input"].begin(), config["input"].end(),
                                [](const Document& it) { return it.value("dims", Document()).empty(); });
  if (entry.batching && open && config.value("max_batch_size", 0) == 0) {
    config["max_batch_size"] = batch::Limits(entry, kMostRows, batch::kUnlimited).joined[entry.batching->rows];
  }
  const FirstAxis first = first_axis(config, entry, interface);
  complete_tensors(config["input"], interface.inputs(), first, true);
  complete_tensors(config["output"], interface.outputs(), first, false);
  if (first != FirstAxis::plain && !config.contains("dynamic_batching") && !config.contains("sequence_batching")) {
    config["dynamic_batching"] = Document::object();
  }
  return config.dump();
}

FirstAxis check_config(std::string_view json, const Entry& entry) {
  Document config = Document::parse(json);
  const serve::Interface interface(entry);
  const FirstAxis first = first_axis(config, entry, interface);
  check_tensors(config["input"], interface.inputs(), first, "input");
  check_tensors(config["output"], interface.outputs(), first, "output");
  return first;
}

} // namespace ingot::triton
