#include "lm/description.hpp"

#include "base/json.hpp"

namespace ingot::lm {
namespace {

// No product of a row's size and the batch can overflow.
constexpr std::int64_t kMaxCount = 1 << 24;
constexpr std::int64_t kMaxBatch = 1 << 16;
constexpr std::int64_t kMaxRowElements = std::int64_t{1} << 40;
constexpr std::size_t kMaxAxes = 7;

/// Returns the number of elements.
std::int64_t read_sizes(const Json& list, std::vector<std::int64_t>& sizes) {
  std::int64_t count = 1;
  for (const Json& size : list.items(1, kMaxAxes)) {
    count *= sizes.emplace_back(size.integer(1, kMaxRowElements / count));
  }
  return count;
}

CacheTensor read_cache_tensor(const Json& json) {
  const std::optional<DType> dtype = dtype_from_name(json.at("dtype").string());
  if (!dtype) {
    json.at("dtype").reject("expected a dtype");
  }
  CacheTensor tensor{.dtype = *dtype, .recurrent = json.flag("recurrent")};
  tensor.row_bytes = read_sizes(json.at("sizes"), tensor.sizes) * size_of(*dtype);
  return tensor;
}

} // namespace

Description::Description(std::string_view text) {
  const JsonDocument document(text, "lm.json");
  const Json root = document.root();
  if (const std::int64_t version = root.at("version").integer(1); version > 1) {
    fail(Fault::package, "the package generates by version ", version, " of the loop; it needs a newer Ingot");
  }
  vocabulary = root.at("vocabulary").integer(1, kMaxCount);
  max_length = root.at("max_length").integer(2, kMaxCount);
  max_batch = root.at("max_batch").integer(1, kMaxBatch);
  chunk = root.at("chunk").integer(1, max_length);
  for (const Json& item : root.at("cache").items()) {
    recurrent |= cache.emplace_back(read_cache_tensor(item)).recurrent;
  }
  if (const std::optional<Json> source = root.find("source"); source && source->has("sizes")) {
    source_features = read_sizes(source->at("sizes"), source_sizes);
  } else if (source) {
    max_source_length = source->at("max_length").integer(1, kMaxCount);
    source_vocabulary = source->at("vocabulary").integer(1, kMaxCount);
  }
  const Json settings = root.at("generation");
  const auto tokens = [&](std::string_view key) {
    return settings.at(key).map(
        [&](const Json& id) { return static_cast<std::int32_t>(id.integer(0, vocabulary - 1)); });
  };
  start_tokens = tokens("start_tokens");
  suppressed = tokens("suppressed");
  suppressed_first = tokens("suppressed_first");
  sampling = {settings.at("temperature").real(), settings.at("top_k").integer(0), settings.at("top_p").real(),
              settings.at("repetition_penalty").real(), tokens("stop_tokens")};
}

} // namespace ingot::lm
