#pragma once

// How the requests to an entry combine into one call: docs/internals/format.md gives the meaning of each field.

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

namespace ingot {

/// It fits every variant of its entry: each index and axis exists, and the outputs' sizes follow from the inputs'
/// alone.
struct Batching {
  /// What an integer vector says about another input's joined axis.
  enum class Describes : std::uint8_t { nothing, lengths, starts, offsets };

  struct Input {
    /// Where requests lie end to end. Without one, they combine only if this input is equal in them all.
    std::optional<std::uint32_t> axis;
    std::vector<std::uint32_t> padded; ///< axes that grow to the longest request's size
    std::array<std::byte, 8> filler{}; ///< the element that they are padded with
    Describes describes = Describes::nothing;
    std::uint32_t described = 0; ///< an input with an axis
  };

  std::vector<Input> inputs;
  std::vector<std::uint32_t> outputs; ///< the axis along which each is split
  std::uint32_t rows = 0;             ///< an input whose joined axis is the batch axis
  std::vector<std::uint32_t> tokens;  ///< inputs whose joined and padded axes count against a budget of tokens
};

} // namespace ingot
