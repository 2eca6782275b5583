#pragma once

#include <ingot/ingot_lm.h>

#include <cstddef>
#include <span>

#include "lm/description.hpp"

namespace ingot::lm {

struct Prompt {
  Tokens tokens;
  std::vector<std::byte> source; ///< ids or floats, of four bytes each
  std::int64_t new_tokens = 0;
};

/// A checked copy of what a caller asks for, with the checkpoint's settings filled in.
struct Request {
  std::vector<Prompt> prompts;
  Sampling sampling;
  std::uint64_t seed = 0;
  bool sole_thread = false;
};

// Both throw Fault::input, naming the prompt or the option.
Request generation_request(const Description& description, std::span<const ingot_prompt> prompts,
                           const ingot_generate_options& options);
/// For one step after each prompt, whose token is not kept and so needs no room.
Request logits_request(const Description& description, std::span<const ingot_prompt> prompts);

} // namespace ingot::lm
