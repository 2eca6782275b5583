#pragma once

#include <ingot/ingot.h>

#include <span>
#include <vector>

#include "device/memory.hpp"
#include "plan/plan.hpp"

namespace ingot::run {

/// What a call returned. It keeps its memory for the next call, so a warm call allocates none.
class Results {
public:
  [[nodiscard]] std::span<const ingot_value> values() const { return std::span(values_).first(count_); }
  [[nodiscard]] std::size_t variant() const { return variant_; }
  [[nodiscard]] const char* tree() const { return tree_; }

  void clear() { count_ = 0; }
  /// Whether the address lies in memory that the next call would overwrite.
  [[nodiscard]] bool owns(const std::byte* address) const;

  void begin(const Variant& variant);
  /// Describes a tensor output and finds memory for it, as `options` say.
  device::Extent allocate(std::size_t index, const Output& output, const Values& values, device::Device& device,
                          const ingot_call_options& options);
  /// Sets the scalars, and makes the outputs visible.
  void finish(const Variant& variant, std::size_t variant_index, const Values& values);

private:
  struct Storage {
    std::vector<std::int64_t> layout; ///< the sizes, then the strides
    device::Memory memory;
    device::Extent given; ///< the caller's buffer that this call writes, if any
  };

  std::byte* find_memory(std::size_t index, std::int64_t bytes, device::Device& device,
                         const ingot_call_options& options);

  std::vector<ingot_value> values_;
  std::vector<Storage> storage_;
  std::size_t count_ = 0;
  std::size_t variant_ = 0;
  const char* tree_ = "null";
  bool has_memory_ = false;
};

} // namespace ingot::run
