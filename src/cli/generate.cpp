#include <ingot/ingot_lm.hpp>

#include <charconv>
#include <iostream>
#include <list>
#include <utility>

#include "base/error.hpp"
#include "cli/call.hpp"

namespace ingot::cli {
namespace {

using Tokens = std::vector<std::int32_t>;

/// The numbers may be set apart by commas or spaces, and stand in brackets, as Python prints a list.
Tokens parse_tokens(std::string_view option, std::string_view text) {
  constexpr std::string_view kApart = ", []\t\r\n";
  Tokens tokens;
  for (std::size_t at = 0; (at = text.find_first_not_of(kApart, at)) != std::string_view::npos;) {
    const std::string_view word = text.substr(at, text.find_first_of(kApart, at) - at);
    const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), tokens.emplace_back());
    if (error != std::errc() || end != word.data() + word.size()) {
      fail(Fault::argument, option, ": expected token ids such as 1,2,3, got '", word,
           "'. For text, use 'python -m ingot chat'");
    }
    at += word.size();
  }
  return tokens;
}

/// The prompts that the options give, and the memory that they point into.
class Prompts {
public:
  Prompts(const Options& options, const ingot_lm_info& info) {
    if (options.prompts.empty() && options.inputs.empty()) {
      fail(Fault::argument, "generate needs ", info.source_features != 0 ? "--inputs" : "--prompt");
    }
    if (info.source_features != 0 ? !options.prompts.empty() : !options.inputs.empty()) {
      fail(Fault::argument, "this model reads ",
           info.source_features != 0 ? "features, from --inputs" : "token ids, from --prompt");
    }
    const bool encodes = info.max_source_length != 0 || info.source_features != 0;
    if (!encodes && !options.decoder_prompt.empty()) {
      fail(Fault::argument, "--decoder-prompt is for a model with an encoder");
    }
    const Tokens& start = tokens_.emplace_back(parse_tokens("--decoder-prompt", options.decoder_prompt));
    for (const std::string& text : options.prompts) {
      const Tokens& ids = tokens_.emplace_back(parse_tokens("--prompt", text));
      prompts_.push_back(encodes ? ingot_prompt{start.data(), start.size(), ids.data(), ids.size()}
                                 : ingot_prompt{ids.data(), ids.size()});
    }
    const std::array<std::string, 1> name{"source"};
    for (const std::string& path : options.inputs) {
      const auto& tensors = files_.emplace_back(std::span(&path, 1), name, name).tensors();
      if (tensors.size() != 1 || tensors.begin()->second.tensor.dtype != DType::float32) {
        fail(Fault::input, path, ": expected one float32 tensor of features");
      }
      const std::span bytes = tensors.begin()->second.tensor.bytes;
      prompts_.push_back({start.data(), start.size(), bytes.data(), bytes.size() / sizeof(float)});
    }
  }

  [[nodiscard]] std::span<const ingot_prompt> get() const { return prompts_; }

private:
  std::list<Tokens> tokens_;
  std::list<InputFiles> files_;
  std::vector<ingot_prompt> prompts_;
};

} // namespace

void generate(const Options& options) {
  Tokens stops = parse_tokens("--stop", options.stop == "none" ? "" : options.stop);
  stops.reserve(1); // Its pointer must not be null.
  const LanguageModel lm(load_model(options));
  const Prompts prompts(options, lm.info());
  lm.start(prompts.get(), {.max_new_tokens = options.max_new_tokens,
                           .temperature = options.temperature,
                           .top_k = options.top_k,
                           .top_p = options.top_p,
                           .repetition_penalty = options.repetition_penalty,
                           .seed = options.seed ? &*options.seed : nullptr,
                           .stop_tokens = options.stop.empty() ? nullptr : stops.data(),
                           .stop_token_count = stops.size(),
                           .sole_thread = 1});
  // Each prompt has a line. The first that is unfinished is printed as it grows, and the later ones wait for it.
  std::vector<std::string> lines(prompts.get().size());
  std::size_t line = 0;
  while (const std::optional<ingot_token> token = lm.next()) {
    lines[token->prompt] += concat(token->id, token->finish == INGOT_FINISH_NONE ? ',' : '\n');
    for (; line < lines.size(); ++line) {
      const std::string text = std::exchange(lines[line], {});
      std::cout << text;
      if (!text.ends_with('\n')) {
        break;
      }
    }
    if (!std::cout.flush()) {
      lm.cancel();
    }
  }
}

} // namespace ingot::cli
