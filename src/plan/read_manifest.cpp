#include <unordered_set>

#include "plan/fields.hpp"
#include "plan/read.hpp"

namespace ingot {
namespace {

/// Whether the strides give each element its own place, with no gaps.
bool is_dense(const Weight& weight) {
  std::vector<std::pair<std::int64_t, std::int64_t>> axes;
  for (std::size_t axis = 0; axis < weight.sizes.size(); ++axis) {
    if (weight.sizes[axis] != 1) {
      axes.emplace_back(weight.strides[axis], weight.sizes[axis]);
    }
  }
  std::ranges::sort(axes);
  std::int64_t expected = 1;
  for (const auto& [stride, size] : axes) {
    if (stride != expected) {
      return false;
    }
    expected *= size;
  }
  return true;
}

void read_layout(const Json& json, Weight& weight) {
  const auto count = [](const Json& item) { return item.integer(0); };
  weight.sizes = json.at("sizes").map(count, 0, kMaxAxes);
  const std::optional<std::int64_t> bytes = dense_bytes(weight.dtype, weight.sizes);
  if (!bytes) {
    json.reject("the sizes ", print_shape(weight.sizes), " overflow");
  }
  weight.bytes = *bytes;
  const std::vector<std::int64_t> row_major = dense_strides(weight.sizes);
  weight.strides = row_major;
  const auto strides = json.find("strides");
  if (!strides || weight.bytes == 0) {
    return;
  }
  weight.strides = strides->map(count, weight.sizes.size(), weight.sizes.size());
  if (!is_dense(weight)) {
    strides->reject("expected a dense layout of ", print_shape(weight.sizes), ", got ", print_shape(weight.strides));
  }
  for (std::size_t axis = 0; axis < weight.sizes.size(); ++axis) {
    // The stride of an axis of one element means nothing, and so may be anything.
    if (weight.sizes[axis] == 1) {
      weight.strides[axis] = row_major[axis];
    }
  }
  weight.row_major = weight.strides == row_major;
}

} // namespace

Manifest read_manifest(std::string_view json) {
  if (json.size() > kMaxPlanBytes) {
    fail(Fault::package, "the manifest has ", json.size(), " bytes, over the limit of ", kMaxPlanBytes);
  }
  const JsonDocument document(json, "manifest");
  const Json root = document.root();
  std::unordered_set<std::string_view> seen;
  const auto unique_name = [&](const Json& item) {
    if (!seen.insert(read_name(item)).second) {
      item.reject("'", item.string(), "' is listed twice");
    }
    return item.string();
  };

  Manifest manifest;
  if (const auto producer = root.find("producer")) {
    for (const auto& [program, version] : producer->members()) {
      manifest.producer.emplace_back(program, version.is_string() ? version.string() : version.dump());
    }
  }
  manifest.targets = root.at("targets").map(unique_name, 1);
  seen.clear();
  manifest.weights = root.at("weights").map([&](const Json& item) {
    Weight weight{.name = unique_name(item.at("name")), .dtype = read_dtype(item.at("dtype"))};
    if (const auto aliases = item.find("aliases")) {
      weight.aliases = aliases->map(unique_name);
    }
    read_layout(item, weight);
    weight.state = item.flag("state");
    weight.external = item.flag("external");
    weight.derived = item.flag("derived");
    // Packages that do not say cannot tell a buffer of the state_dict from any other, but parameters are plain.
    const std::string_view last = std::string_view(weight.name).substr(weight.name.rfind('.') + 1);
    weight.named = item.find("named") ? item.flag("named") : last == "weight" || last == "bias";
    if (weight.name == kPhaseName && (weight.dtype != DType::int64 || weight.sizes.size() > 1 || !weight.state ||
                                      weight.bytes == 0 || weight.bytes > std::int64_t{sizeof(PhaseValues)})) {
      item.reject("expected '", kPhaseName, "' to be state, and an int64 or a vector of up to ", 1 + kMaxCounts);
    }
    if (const auto mark = item.find("mark")) {
      weight.mark = mark->string();
    }
    if (weight.derived && (weight.state || weight.external)) {
      item.reject("a derived weight can be neither state nor external");
    }
    return weight;
  });
  if (const auto unused = root.find("unused_weights")) {
    manifest.unused_weights = unused->map(unique_name);
  }
  if (const auto copies = root.find("copies")) {
    manifest.copies = copies->map([&](const Json& item) {
      WeightCopy copy{item.at("weight").string(), item.at("copy").string()};
      if (!seen.contains(copy.weight) || !seen.contains(copy.copy)) {
        item.reject("expected the names of two weights, got '", copy.weight, "' and '", copy.copy, "'");
      }
      return copy;
    });
  }
  if (const auto file = root.find("weights_file")) {
    manifest.weights_file = read_name(*file);
    if (manifest.weights_file.find('/') != std::string::npos) {
      file->reject("expected a file name with no directory, got '", manifest.weights_file, "'");
    }
  }
  return manifest;
}

} // namespace ingot
