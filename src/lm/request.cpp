#include "lm/request.hpp"

#include <algorithm>
#include <cmath>
#include <random>
#include <utility>

#include "base/error.hpp"
#include "base/shape.hpp"

namespace ingot::lm {
namespace {

// The kernels hold the settings in 32 bits, and divide by them.
constexpr double kLeastFactor = 1e-20;
constexpr double kMostFactor = 1e20;

template <class Item> std::span<const Item> items_of(const std::string& name, const void* items, std::size_t count) {
  if (items == nullptr && count != 0) {
    fail(Fault::argument, name, ": expected ", count, " elements, got a null pointer");
  }
  return {static_cast<const Item*>(items), count};
}

void check_ids(const std::string& name, std::span<const std::int32_t> ids, std::int64_t vocabulary) {
  for (std::size_t index = 0; index < ids.size(); ++index) {
    if (ids[index] < 0 || ids[index] >= vocabulary) {
      fail(Fault::input, name, ": expected ids from 0 to ", vocabulary - 1, ", the vocabulary, got ", ids[index],
           " at position ", index);
    }
  }
}

std::span<const std::byte> source_of(const Description& description, const std::string& name,
                                     const ingot_prompt& prompt) {
  if (description.source_features != 0) {
    if (std::cmp_not_equal(prompt.source_count, description.source_features)) {
      fail(Fault::input, name, ": expected features of shape ", print_shape(description.source_sizes), ", got ",
           prompt.source_count, " numbers");
    }
    return std::as_bytes(items_of<float>(name, prompt.source, prompt.source_count));
  }
  if (description.max_source_length == 0) {
    if (prompt.source_count != 0) {
      fail(Fault::input, name, " has a source, but the model has no encoder");
    }
    return {};
  }
  if (prompt.source_count == 0 || std::cmp_greater(prompt.source_count, description.max_source_length)) {
    fail(Fault::input, name, ": expected 1 to ", description.max_source_length,
         " tokens for the encoder, the package's max_source_length, got ", prompt.source_count);
  }
  const auto ids = items_of<std::int32_t>(name, prompt.source, prompt.source_count);
  check_ids(name, ids, description.source_vocabulary);
  return std::as_bytes(ids);
}

/// Each must leave `room` for new tokens.
std::vector<Prompt> prompts_of(const Description& description, std::span<const ingot_prompt> given,
                               std::uint64_t room) {
  const auto length = static_cast<std::uint64_t>(description.max_length);
  std::vector<Prompt> prompts;
  for (const ingot_prompt& prompt : given) {
    const std::string name = concat("prompt ", prompts.size());
    std::span tokens = items_of<std::int32_t>(name, prompt.tokens, prompt.count);
    tokens = tokens.empty() ? description.start_tokens : tokens;
    if (tokens.empty()) {
      fail(Fault::input, name,
           description.has_encoder() ? ": the checkpoint leaves open how the decoder starts, so give a decoder prompt"
                                     : " is empty: expected at least one token");
    }
    if (room > length || tokens.size() > length - room) {
      fail(Fault::input, name, " is too long: it has ", tokens.size(), " tokens and needs room for ", room,
           " new ones, but the package's max_length is ", length);
    }
    check_ids(name, tokens, description.vocabulary);
    const std::span source = source_of(description, name, prompt);
    prompts.push_back({{tokens.begin(), tokens.end()}, {source.begin(), source.end()}});
    // Such a model takes one position for its whole batch.
    if (description.has_encoder() && description.max_batch > 1 && tokens.size() != prompts.front().tokens.size()) {
      fail(Fault::input, name, ": expected the decoder prompts of one call to have one length, got ", tokens.size(),
           " after ", prompts.front().tokens.size());
    }
  }
  return prompts;
}

Sampling sampling_of(const Description& description, const ingot_generate_options& options) {
  Sampling sampling = description.sampling;
  sampling.temperature = options.temperature;
  sampling.top_k = options.top_k == 0 ? sampling.top_k : options.top_k;
  sampling.top_p = options.top_p == 0 ? sampling.top_p : options.top_p;
  sampling.repetition_penalty =
      options.repetition_penalty == 0 ? sampling.repetition_penalty : options.repetition_penalty;
  const auto is_factor = [](double value) { return value >= kLeastFactor && value <= kMostFactor; };
  if (sampling.temperature != 0 && !is_factor(sampling.temperature)) {
    fail(Fault::input, "temperature: expected 0, or a number from 1e-20 to 1e20, got ", sampling.temperature);
  }
  if (!is_factor(sampling.repetition_penalty)) {
    fail(Fault::input, "repetition_penalty: expected a number from 1e-20 to 1e20, got ", sampling.repetition_penalty);
  }
  if (sampling.top_k < -1) {
    fail(Fault::input, "top_k: expected a count, or -1 for no limit, got ", sampling.top_k);
  }
  sampling.top_k = std::clamp<std::int64_t>(sampling.top_k, 0, description.vocabulary);
  if (std::isnan(sampling.top_p) || sampling.top_p <= 0 || sampling.top_p > 1) {
    fail(Fault::input, "top_p: expected a number above 0 and at most 1, got ", sampling.top_p);
  }
  const auto stops = items_of<std::int32_t>("stop_tokens", options.stop_tokens, options.stop_token_count);
  if (options.stop_tokens != nullptr) {
    check_ids("stop_tokens", stops, description.vocabulary);
    sampling.stop_tokens.assign(stops.begin(), stops.end());
  }
  return sampling;
}

} // namespace

Request generation_request(const Description& description, std::span<const ingot_prompt> prompts,
                           const ingot_generate_options& options) {
  Request request{.sampling = sampling_of(description, options), .sole_thread = options.sole_thread != 0};
  request.prompts = prompts_of(description, prompts, std::max<std::uint64_t>(options.max_new_tokens, 1));
  for (Prompt& prompt : request.prompts) {
    prompt.new_tokens = options.max_new_tokens != 0 ? static_cast<std::int64_t>(options.max_new_tokens)
                                                    : description.max_length - std::ssize(prompt.tokens);
  }
  if (options.seed != nullptr) {
    request.seed = *options.seed;
  } else if (request.sampling.temperature != 0) {
    std::random_device entropy;
    request.seed = (std::uint64_t{entropy()} << 32U) | entropy();
  }
  return request;
}

Request logits_request(const Description& description, std::span<const ingot_prompt> prompts) {
  Request request{.prompts = prompts_of(description, prompts, 0)};
  for (Prompt& prompt : request.prompts) {
    prompt.new_tokens = 1;
  }
  return request;
}

} // namespace ingot::lm
