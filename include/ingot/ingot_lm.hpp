// An owning type and exceptions over ingot_lm.h, whose contracts hold here too. Header-only C++20.
#pragma once

#include <ingot/ingot.hpp>
#include <ingot/ingot_lm.h>

#include <optional>
#include <string_view>

namespace ingot {
inline namespace v1 {

// A file that the package carries, such as "tokenizer.json"; empty if there is none.
inline std::string_view data_of(const Model& model, const char* name) {
  const void* data = nullptr;
  std::size_t bytes = 0;
  check(ingot_model_data(model.get(), name, &data, &bytes));
  return {static_cast<const char*>(data), bytes};
}

class LanguageModel {
public:
  explicit LanguageModel(const Model& model) {
    ingot_lm* lm = nullptr;
    check(ingot_lm_create(model.get(), &lm));
    handle_.reset(lm);
  }
  [[nodiscard]] ingot_lm* get() const { return handle_.get(); }
  [[nodiscard]] ingot_lm_info info() const {
    auto info = sized<ingot_lm_info>();
    check(ingot_lm_describe(get(), &info));
    return info;
  }

  void start(std::span<const ingot_prompt> prompts, ingot_generate_options options = {}) const {
    options.struct_size = sizeof(options);
    check(ingot_lm_start(get(), prompts.data(), prompts.size(), &options));
  }
  // Empty when the generation has ended.
  [[nodiscard]] std::optional<ingot_token> next() const {
    ingot_token token{};
    check(ingot_lm_next(get(), &token));
    return token.id < 0 ? std::nullopt : std::optional(token);
  }
  void cancel() const { ingot_lm_cancel(get()); }
  void reset() const { check(ingot_lm_reset(get())); }

  // The new tokens of each prompt, with its stop token.
  [[nodiscard]] std::vector<std::vector<std::int32_t>> generate(std::span<const ingot_prompt> prompts,
                                                                const ingot_generate_options& options = {}) const {
    start(prompts, options);
    std::vector<std::vector<std::int32_t>> tokens(prompts.size());
    while (const std::optional<ingot_token> token = next()) {
      tokens[token->prompt].push_back(token->id);
    }
    return tokens;
  }

private:
  struct Destroy {
    void operator()(ingot_lm* lm) const { ingot_lm_destroy(lm); }
  };
  std::unique_ptr<ingot_lm, Destroy> handle_;
};

} // namespace v1
} // namespace ingot
