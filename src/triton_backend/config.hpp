#pragma once

#include <string>

#include "serve/interface.hpp"

namespace ingot::triton {

/// What the first axis of a tensor means to the server.
enum class FirstAxis : std::uint8_t {
  plain, ///< nothing: the server does not batch
  rows,  ///< the batch axis, which every input and output of the entry has there
  added  ///< one more than the entry has, of size 1, since the server batches only tensors that agree on it
};

/// What a model's config.pbtxt says, from the JSON that the server makes of it.
struct Config {
  explicit Config(std::string_view json);

  std::string file = "model.ingot";
  std::string entry; ///< this and the next: parameters, or empty
  std::string weights;
  std::int64_t max_batch_size = 0;
};

/// The config with whatever it leaves open taken from the entry.
std::string completed(std::string_view json, const Entry& entry);

/// Throws Fault::argument if the config's tensors or its batching do not fit the entry.
FirstAxis check_config(std::string_view json, const Entry& entry);

} // namespace ingot::triton
